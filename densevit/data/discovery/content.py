"""Tells what a file is by looking into it."""

import os
import re
from collections import Counter
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import cv2
import numpy as np

from densevit.data.cache import once
from densevit.data.coco_file import NotCocoError
from densevit.data.decoding import open_image
from densevit.data.formats import SUFFIXES, UNREADABLE, read_set
from densevit.data.formats.table import is_box_table, other_columns
from densevit.data.formats.via import SHAPE_COLUMN, read_regions, text_of
from densevit.data.masks import COLOUR, find_runs, read_codes
from densevit.data.sources.patterns import suffix_of
from densevit.data.sources.source import Source
from densevit.errors import UserError

_YOLO_LINE = re.compile(
    rb"^(\xef\xbb\xbf)?[ \t]*\d+(\.0*)?([ \t]+-?([01]?[.,]\d*|[01]|[\d.]+e-\d+|[01]\.0*e\+0+)(?!\S)){4}",
    re.MULTILINE,
)
_PIXEL_BOX = re.compile(rb"(?<![\w.])(\d{1,5}(\.\d{0,20})?[ \t,;()]{1,4}){3}[1-9]")
_SIDE = 512


class Look(IntEnum):
    PHOTO = 0
    FLAT = 1  # colour or many greys, in solid regions or at two extremes: a mask, a drawing or a scan
    MASK = 2  # a few numbers


def head_of(path: str) -> bytes:
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(2**16) if os.path.isfile(path) else b""
    return b""


def look_of(paths: list[str]) -> Look:
    """Of a few pictures of one series. Blank ones say nothing."""
    looks = [once(("look", path), lambda path=path: _look(path)) for path in paths]  # type: ignore[misc]
    telling = sorted(look for look in looks if look is not None)
    return telling[(len(telling) - 1) // 2] if telling else Look.MASK


def _look(path: str) -> Look | None:
    try:
        with open_image(path) as image:
            image.draft(None, (_SIDE, _SIDE))
            is_plain = len(image.getbands()) == 1
            pixels = np.asarray(image if is_plain else image.convert("RGB"))
    except UserError:
        return Look.PHOTO
    rows = pixels[:: max(1, len(pixels) // 128)]
    codes = rows if is_plain else rows.astype(np.int32) @ np.array([1 << 16, 1 << 8, 1], np.int32)
    distinct, which, lengths = find_runs(codes)
    if len(distinct) == 1:
        return None
    # A black border makes a scan flat too, so the commonest value does not count.
    others = lengths[which != np.bincount(which, lengths).argmax()]
    is_grey = is_plain or bool((rows[..., 0] == rows[..., 2]).all())
    if others.mean() > 2.5 + len(distinct) / 100 or (len(distinct) <= 16 and lengths.mean() > 2):
        return Look.MASK if is_grey else Look.FLAT
    grey = rows if is_plain else rows.max(-1)
    middling, bright = ((grey > share * grey.max()).mean() for share in (0.15, 0.8))
    return Look.FLAT if middling < 0.99 and middling - bright < min(0.15, 2 * bright) else Look.PHOTO


def small_codes(path: str, side: int = 64) -> np.ndarray:
    codes = read_codes(path).astype(np.int32)
    return cv2.resize(codes, (side, side), interpolation=cv2.INTER_NEAREST)


def are_alike(paths: list[str]) -> bool:
    """Whether masks all mark about the same region, as those of a camera's field do."""
    with suppress(UserError):
        marked = np.array([small_codes(path) != 0 for path in paths])
        return (
            len(paths) > 2
            and marked.all(0).sum() > 0.9 * marked.any(0).sum()
            and not marked.all(0).mean() > 0.9
        )
    return False


def are_equivalent(pairs: list[tuple[str, str]]) -> bool:
    """Whether each pair of masks has the same regions, in one other set of values."""
    with suppress(UserError):
        codes = np.hstack([[small_codes(path, 256).ravel() for path in pair] for pair in pairs]).astype(
            np.int64
        )
        count = len(np.unique(codes[0] * 2 * COLOUR + codes[1]))
        return 1 < count == len(np.unique(codes[0])) == len(np.unique(codes[1]))
    return False


def format_of_one(path: str) -> str | None:
    """The format of a text file that labels one image. An empty file could be YOLO's."""
    head, suffix = head_of(path), suffix_of(path)
    if suffix == ".txt":
        if not head.strip():
            return ""
        return "yolo" if _YOLO_LINE.search(head) else "text" if _PIXEL_BOX.search(head) else None
    if suffix == ".xml":
        return "voc" if re.search(rb"<annotation[\s>]", head, re.IGNORECASE) else None
    return (
        "labelme" if suffix == ".json" and re.search(rb'"(shapes|imagePath|imageData)"\s*:', head) else None
    )


def format_of_set(path: str) -> str | None:
    """The format of a file that labels many images. Raises `UserError` for JSON that is broken."""
    head = head_of(path)
    if suffix_of(path) == ".xml":
        return "cvat" if re.search(rb"<annotations>\s*<(version|meta|image)\b", head) else None
    if SHAPE_COLUMN.search(head.decode("latin-1")) or b'"regions"' in head or b'"_via_' in head:
        with suppress(KeyError, TypeError, AttributeError):
            return "via" if suffix_of(path) == ".csv" or read_regions(path) else None
    if suffix_of(path) in SUFFIXES["table"] and is_box_table(head.decode("utf-8-sig", "replace")):
        return "table"
    if suffix_of(path) != ".json":
        return None
    if b'"category_name"' in head and b'"score"' in head and head.lstrip().startswith(b"["):
        return "results"
    with suppress(NotCocoError):
        read_set(path, Source("coco"))
        return "coco"
    return None


def class_attributes(paths: list[str], format: str) -> dict[str, list[str]]:
    """Each object's value, for VIA's attributes or a table's columns that more than a few have."""
    objects: list[dict] = []
    for path in paths:
        with suppress(*UNREADABLE):
            objects += (
                other_columns(path)
                if format == "table"
                else [attributes for own in read_regions(path).values() for _, attributes in own]
            )
    counts = Counter(key for attributes in objects for key, value in attributes.items() if text_of(value))
    return {
        key: [text_of(attributes.get(key)) for attributes in objects]
        for key, count in counts.items()
        if count > len(objects) / 10
    }
