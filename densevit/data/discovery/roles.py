"""Tells splits apart by the words in their paths."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile

from densevit.data.sources.lists import ROLE_WORD, role_in

LABEL_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anns", "annot", "anno"),
    *("gt", "gts", "truth", "groundtruth", "seg", "segs", "segmentation", "segmentations", "manual"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photo", "photos", "frames"}
_PLAIN_WORDS = {
    *LABEL_WORDS,
    *IMAGE_WORDS,
    *("set", "data", "dataset", "split", "subset", "dir", "folder", "list", "files", "input", "ground"),
    *("instances", "coco", "json", "csv", "txt", "val", "dev", "crop", "crops", "a", "b"),
}


def words_of(path: str) -> list[str]:
    """Lower-case words, split at anything but letters and at camelCase."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path).lower())


def blanked(text: str) -> str:
    """What the names of all splits share."""
    return ROLE_WORD.sub("\0", text).lower()


def roles_of(paths: Iterable[str]) -> dict[str, tuple[str, str]]:
    """For each path that names a split: its role, and the path's start up to the part that says so.

    A part says so if its other words are plain, as in train_images, or if it has a fellow of another role,
    as traincrop has in testcrop. A test_site among other places is only a place.
    """
    paths = set(paths)
    named = {part: role for part in {p for path in paths for p in path.split("/")} if (role := role_in(part))}
    fellows = defaultdict(set)
    for part, role in named.items():
        fellows[blanked(part)].add(role)
    sure = {
        part
        for part in named
        if len(fellows[blanked(part)]) > 1
        or (set(words_of(ROLE_WORD.sub(" ", part, 1))) <= _PLAIN_WORDS and not part.lower().startswith("dev"))
    }

    def by(parts_that_say: Iterable[str]) -> dict[str, tuple[str, str]]:
        saying, found = set(parts_that_say), {}
        for path in paths:
            parts = path.split("/")
            if last := max((n for n, part in enumerate(parts, 1) if part in saying), default=0):
                found[path] = named[parts[last - 1]], "/".join(parts[:last]) + "/" * (last < len(parts))
        return found

    loose = by(named) | by(sure)
    roles = {role for role, _ in loose.values()}
    return loose if len(loose) == len(paths) and "train" in roles and len(roles) > 1 else by(sure)


def shared_start(paths: Iterable[list[str]]) -> list[str]:
    """The parts that all begin with."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return [column[0] for column in columns]


def spread(items: list, count: int = 200) -> list:
    """An even sample, which is enough to recognise a layout."""
    return items if len(items) <= count else [items[n * len(items) // count] for n in range(count)]
