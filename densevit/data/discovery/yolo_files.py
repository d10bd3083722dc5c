"""Reads what comes beside YOLO's labels: data.yaml, or a list of classes."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from densevit.data.discovery.class_lists import find_class_list, nearest_to
from densevit.data.discovery.content import head_of
from densevit.data.pairing import endings
from densevit.data.sources.patterns import files_in, suffix_of
from densevit.data.sources.samples import Sample
from densevit.data.sources.source import ROLES, Source
from densevit.data.text import composed, read_lines, read_yaml
from densevit.errors import UserError

_MOST_BYTES = 2**20


def describe_yolo(root: str, source: Source, samples: list[Sample], remarks: list[str]) -> Source:
    """Adds the names of the classes, and what else the files beside the labels say."""
    labels = sorted({sample.label for sample in samples} - {""})
    found = {name: settings for name in files_in(root) if (settings := _settings(root, name))}
    nearest = nearest_to(list(found), labels)
    if len({tuple(_names(name, found[name])) for name in nearest}) > 1:
        raise UserError(
            f"{' and '.join(nearest[:4])} name different classes, so a number may not mean one class. Point "
            "--data-root at the folder of one data set, or move the other files out of it."
        )
    if nearest:
        name, settings = nearest[0], found[nearest[0]]
        source = replace(source, names=_names(name, settings), keypoints="kpt_shape" in settings)
        source = (
            replace(source, splits=_splits(settings, samples) or source.splits)
            if source.splits == dict(train=[""])
            else source
        )
        remarks.append(f"{name} names the classes.")
    elif listed := find_class_list(Path(root), labels):
        if listed.doubtful and _highest(root, labels) < len(listed.names) - 1:
            listed.refuse_header()
        numbers = range(len(listed.names)) if listed.colours or not listed.codes else listed.codes
        if list(numbers) == [*range(1, len(numbers) + 1)] and _highest(root, labels) < len(numbers):
            raise UserError(
                f"{listed.path} counts from 1, and YOLO's classes from 0. Number its lines from 0."
            )
        source = replace(source, names=_in_order(dict(zip(numbers, listed.names, strict=True))))
        remarks.append(f"{os.path.relpath(listed.path, root)} names the classes.")
    else:
        remarks.append("No data.yaml or classes.txt names the classes, so they go by their numbers.")
        source = replace(source, names=_in_order({_highest(root, labels): ""}))
    # YOLO's tools write no file for an image without objects, nor for one that nobody has labelled yet.
    bare = [sample.image for sample in samples if not sample.label]
    if bare and len(bare) <= len(samples) / 4 and not _have_objects(root, bare):
        remarks.append(
            f"{len(bare):,} images have no label file. As in YOLO, they show no objects (backgrounds=True)."
        )
        return replace(source, backgrounds=True)
    return source


def _have_objects(root: str, images: list[str]) -> bool:
    """Whether a VOC or labelme file shows that one was labelled, and only never converted."""
    names = {Path(image).stem + suffix for image in images for suffix in (".xml", ".json")}
    return any(
        re.search(rb'<object[\s>]|"points"\s*:', head_of(os.path.join(root, path)))
        for path in files_in(root)
        if os.path.basename(path) in names
    )


def _settings(root: str, name: str) -> dict[str, Any] | None:
    path = Path(root, name)
    if suffix_of(name) not in (".yaml", ".yml") or not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return None
    if b"names" not in path.read_bytes().replace(b"\0", b""):
        return None
    settings = read_yaml(path)
    return settings if isinstance(settings, dict) and settings.get("names") else None


def _names(file: str, settings: dict[str, Any]) -> list[str]:
    names = settings["names"]
    numbered = names if isinstance(names, dict) else dict(enumerate(names)) if isinstance(names, list) else {}
    if not numbered or not all(str(n).isdecimal() and isinstance(name, str) for n, name in numbered.items()):
        raise UserError(f"The names in {file} are neither a list nor numbered. Write names: [cat, dog].")
    return _in_order({int(number): name for number, name in numbered.items()})


def _in_order(names: dict[int, str]) -> list[str]:
    if max(names) > 100_000:
        raise UserError(f"A class has the number {max(names):,}. Number YOLO's classes from 0.")
    return [composed(names.get(number, "").strip()) or f"class {number}" for number in range(max(names) + 1)]


def _highest(root: str, labels: list[str]) -> int:
    words = (
        line.split()[0].partition(".")[0] for name in labels for line in read_lines(Path(root, name)) if line
    )
    return max((int(word) for word in words if word.isdecimal()), default=0)


def _splits(settings: dict[str, Any], samples: list[Sample]) -> dict[str, list[str]] | None:
    """For folders whose own names give no split."""
    folders = {sample.image.rpartition("/")[0] for sample in samples}
    found: dict[str, list[str]] = {}
    for role in ROLES:
        stated = settings.get(role) or []
        for path in filter(
            lambda path: isinstance(path, str), stated if isinstance(stated, list) else [stated]
        ):
            ends = endings(path.rstrip("/\\"))
            matching = next(filter(None, ([f for f in folders if end in endings(f)] for end in ends)), [])
            found.setdefault(role, []).extend(f"{folder}/" for folder in matching if len(matching) == 1)
    found = {role: starts for role, starts in found.items() if starts}
    starts = [start for each in found.values() for start in each]
    return found if "train" in found and len(found) > 1 and len(set(starts)) == len(starts) else None
