"""Reads a COCO file into the one ground truth that training and evaluation share."""

import marshal
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from densevit.data.cache import remembered, stamp
from densevit.data.coco_objects import Mask, as_flag, clean_object
from densevit.data.decoding import MAX_PIXELS
from densevit.data.findings import Findings
from densevit.data.pairing import normal
from densevit.data.text import composed, read_json
from densevit.errors import UserError

MOST_BOXED = 0.25  # the share of objects without a mask up to which masks are learnt
BOXED = "Objects have no mask, or only polygons of under three points. Only their boxes are used."
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, OverflowError)
_UNKNOWN_SIZE = (2**15, 2**15)  # nothing lies outside an image whose size the file leaves out


class NotCocoError(UserError):
    """The file is JSON of another kind."""


class CocoImage(NamedTuple):
    id: int | str
    file: str
    width: int | None
    height: int | None
    counts: dict[str, int]  # objects by category name
    boxed: dict[str, int]  # those of them that came without a mask
    encoded: dict[str, int]  # those that have an RLE mask and are not crowds
    packed: bytes  # the objects, serialised: a tenth of the memory, and quick to load from the cache


@dataclass
class CocoFile:
    categories: dict[str, int | str]  # the id of each name, in the file's order
    parents: set[str]  # names that are another category's supercategory
    images: list[CocoImage]
    findings: Findings

    def objects(self, image: CocoImage, classes: Sequence[str]) -> list[dict[str, Any]]:
        return unpack_objects(image.packed, labels_of(classes))

    def ids_of(self, classes: Sequence[str]) -> list[int | str | None]:
        return [self.categories.get(composed(name)) for name in classes]


def labels_of(classes: Sequence[str]) -> dict[str, int]:
    return {composed(name): label for label, name in enumerate(classes)}


def unpack_objects(packed: bytes, labels: dict[str, int]) -> list[dict[str, Any]]:
    """id, label, bbox (x, y, w, h), area, iscrowd and segmentation of each object of the named classes."""
    return [dict(found, label=labels[name]) for name, found in marshal.loads(packed) if name in labels]


def region_of(found: dict[str, Any]) -> Mask:
    """An object's mask, or the outline of its box if it has none."""
    x, y, w, h = found["bbox"]
    return found["segmentation"] or [[x, y, x + w, y, x + w, y + h, x, y + h]]


def read_coco(path: str | os.PathLike[str]) -> CocoFile:
    return cached(
        "coco", Path(path), lambda: stamp(Path(path)), lambda: clean(_parse(Path(path)), Findings())
    )


def cached(kind: str, path: str | Path, state: Callable[[], Any], read: Callable[[], tuple]) -> CocoFile:
    """`read` gives what `clean` does. Until `state` gives something else, later calls read the cache."""

    def refresh(stored: tuple | None) -> tuple:
        current = state()
        return stored if stored and stored[0] == current else (current, read())

    try:
        categories, parents, images, faults, notes = remembered(kind, path, refresh)[1]
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    return CocoFile(categories, parents, [CocoImage(*image) for image in images], Findings(faults, notes))


def _parse(path: Path) -> dict[str, Any]:
    content = read_json(path)
    if not isinstance(content, dict) or not all(
        isinstance(content.get(k), list) for k in ("images", "categories")
    ):
        raise NotCocoError(
            f"{path} is not in COCO format, which has lists of images, annotations and categories."
        )
    if not isinstance(content.get("annotations") or [], list):
        raise NotCocoError(f"{path} is not in COCO format: its annotations are not a list.")
    return content


def _id(value: Any) -> int | str:
    """One spelling of 7, 7.0 and "7"."""
    if type(value) is int:
        return value
    if isinstance(value, str):
        return int(value) if value.isdecimal() and str(int(value)) == value else value
    return int(value) if value == int(value) else str(value)


def reason(error: Exception) -> str:
    return f"it has no {error}" if isinstance(error, KeyError) else str(error)


def _categories(content: dict[str, Any], findings: Findings) -> tuple[dict[int | str, str], set[str]]:
    names: dict[int | str, str] = {}
    parents = set()
    for position, category in enumerate(content["categories"]):
        try:
            key, name = _id(category["id"]), composed(str(category["name"]).strip())
            if category["name"] is None or not name:
                raise KeyError("name")
        except MALFORMED as error:
            findings.fault("Categories are malformed. Mend them.", f"number {position + 1}: {reason(error)}")
            continue
        if names.setdefault(key, name) != name:
            findings.fault(
                "Categories share an id. Give each its own.", f"id {key}: {names[key]!r} and {name!r}"
            )
        parents |= {composed(str(category.get("supercategory")).strip())} - {name}
    return names, parents


def _images(content: dict[str, Any], findings: Findings) -> dict[int | str, tuple[str, Any, Any]]:
    images: dict[int | str, tuple[str, Any, Any]] = {}
    for position, image in enumerate(content["images"]):
        try:
            key, file = _id(image["id"]), normal(image["file_name"])
            width, height = (int(float(image.get(side) or 0)) for side in ("width", "height"))
            if min(width, height) < 0 or width * height > MAX_PIXELS:
                raise ValueError(f"{file} is {width}x{height}; the limit is {MAX_PIXELS:,} pixels")
        except MALFORMED as error:
            findings.fault(
                "Image entries are malformed. Mend them.", f"number {position + 1}: {reason(error)}"
            )
            continue
        if key in images:
            findings.fault(
                "Images share an id, so it is unclear whose the objects are. Give each its own.",
                f"id {key}: {images[key][0]} and {file}",
            )
        images[key] = (file, width, height) if width and height else (file, None, None)
    return images


def _are_all_crowds(annotations: list[Any]) -> bool:
    """Some exporters take iscrowd=1 to mean RLE. Real crowds are a few among the objects."""
    flags = (each.get("iscrowd") for each in annotations if isinstance(each, dict))
    crowds = sum(map(as_flag, filter(None, flags)))
    return crowds > max(3, len(annotations) / 2)


def _without_doubles(objects: list[tuple[str, dict[str, Any]]], findings: Findings) -> list:
    boxes = {(name, *found["bbox"]) for name, found in objects}
    if len(boxes) == len(objects):
        return objects
    unique: dict[str, tuple[str, dict[str, Any]]] = {}
    for entry in objects:
        if unique.setdefault(repr((entry[0], dict(entry[1], id=0))), entry) is not entry:
            findings.note("Objects are listed twice, and count once.", f"id {entry[1]['id']}")
    return list(unique.values())


def _counted(names: list[str]) -> dict[str, int]:
    """For the few objects of an image, making a Counter takes longer than counting."""
    counts = dict.fromkeys(names, 0)
    for name in names:
        counts[name] += 1
    return counts


def clean(content: dict[str, Any], findings: Findings) -> tuple:
    """The one pass over the objects of every format. Gives the fields of a CocoFile, as plain data."""
    names, parents = _categories(content, findings)
    images = _images(content, findings)
    objects = defaultdict(list)
    seen = set()
    annotations = content.get("annotations") or []
    if _are_all_crowds(annotations):
        findings.note("Most objects are marked as crowds, as some tools mark RLE. They are read as ordinary.")
        annotations = [dict(each, iscrowd=0) if isinstance(each, dict) else each for each in annotations]
    is_official = "cocodataset.org" in str(content.get("info")) and len(names) == 80  # scored as it stands
    for position, annotation in enumerate(annotations):
        name = ""
        try:
            key = position + 1 if annotation.get("id") is None else _id(annotation["id"])
            name, image, category = f"id {key}", _id(annotation["image_id"]), _id(annotation["category_id"])
            if key in seen:
                findings.note("Annotation ids repeat. Each annotation still counts once.", name)
            seen.add(key)
            if image not in images:
                findings.note("Annotations belong to no listed image, and are left out.", name)
                continue
            if category not in names:
                raise ValueError(f"category_id {category} is not among the categories")
            file, width, height = images[image]
            if width is None and isinstance(annotation.get("segmentation"), dict):
                height, width = annotation["segmentation"]["size"]
                images[image] = file, width, height
            found = clean_object(annotation, (width, height) if width else _UNKNOWN_SIZE, name, findings)
        except MALFORMED as error:
            name = name or f"number {position + 1}"
            findings.fault("Annotations are malformed. Mend or remove them.", f"{name}: {reason(error)}")
            continue
        if not found:
            continue
        if not found["segmentation"]:
            findings.note(BOXED, name)
        found["id"] = key
        objects[image].append((names[category], found))
    _check_units(images, objects, findings)
    rows = []
    for key, entry in images.items():
        own = objects.get(key, []) if is_official else _without_doubles(objects.get(key, []), findings)
        plain = [name for name, o in own if not o["segmentation"]]
        encoded = [name for name, o in own if isinstance(o["segmentation"], dict) and not o["iscrowd"]]
        counts = (_counted(kind) for kind in ([name for name, _ in own], plain, encoded))
        rows.append((key, *entry, *counts, marshal.dumps(own)))
    # Of two categories with one name, the later is the class: Roboflow lists a parent first.
    return {name: key for key, name in names.items()}, parents, rows, findings.faults, findings.notes


def _check_units(images: dict, objects: dict, findings: Findings) -> None:
    """Refuses boxes that are well formed but are not x, y, width and height in pixels."""
    beyond, total, like_corners = [], 0, True
    for key, entries in objects.items():
        file, width, height = images[key]
        if all(max(found["bbox"]) <= 1 and min(found["bbox"][2:]) < 1 for _, found in entries):
            findings.fault("Boxes are in 0-1 units. COCO's are x, y, width and height in pixels.", file)
        for _, found in entries:
            x, y, w, h = found["bbox"]
            total += 1
            like_corners &= w > x and h > y
            if width and (x + w > 1.05 * width + 1 or y + h > 1.05 * height + 1):
                beyond.append(f"id {found['id']}")
    if like_corners and len(beyond) > max(2, total / 10):
        findings.fault(
            "Boxes overrun their images and look like x1, y1, x2, y2. COCO's are x, y, width, height.",
            *beyond,
        )
    elif beyond:
        findings.note("Boxes reach well beyond their image.", *beyond)
