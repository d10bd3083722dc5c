"""Tells splits apart by the words in their paths."""

import re
from collections.abc import Iterable

from densevit.data.findings import listing
from densevit.errors import UserError

_ROLES = {
    **dict.fromkeys(("train", "training", "trainannot"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "valannot", "eval"), "val"),
    **dict.fromkeys(("test", "testing", "testannot"), "test"),
}


def words_of(path: str) -> list[str]:
    """Lower-case words, split at anything but letters and at camelCase."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path).lower())


def role_of(path: str) -> str:
    """The split that the last such word names: "train", "val" or "test". Empty without one."""
    return next((_ROLES[word] for word in reversed(words_of(path)) if word in _ROLES), "")


def choose_splits(paths: Iterable[str], remarks: list[str]) -> dict[str, str]:
    """The file or folder of each split. There is always one for "train"."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(role_of(path), []).append(path)
    if "train" in groups and "" in groups:
        remarks.append(f"Not used, as their names give no split: {listing(groups.pop(''))}")
    if "train" not in groups:
        groups["train"] = groups.pop(next(role for role in ("", "val", "test") if role in groups))
    for role, found in groups.items():
        if len(found) > 1:
            raise UserError(
                f"The {role} split could be any of {listing(found)}. Point --data-root at a folder that "
                "holds one data set, and name its parts with train, val and test."
            )
    return {role: found[0] for role, found in groups.items()}


def spread(items: list, count: int = 200) -> list:
    """An even sample, which is enough to recognise a layout."""
    return items[:: max(1, len(items) // count)]
