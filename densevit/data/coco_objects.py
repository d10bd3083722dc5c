"""Cleans one COCO annotation. A sound one keeps every number exactly as the file has it."""

from math import hypot, isfinite, radians
from typing import Any

import numpy as np
from pycocotools import mask as rle

from densevit.data.findings import Findings

Mask = list[list[float]] | dict[str, Any]
Size = tuple[int, int]  # width, height


def as_flag(value: object) -> bool:
    return value.strip().lower() not in ("", "0", "false") if isinstance(value, str) else bool(value)


def _numbers(values: Any) -> list[float]:
    try:
        total = sum(values)
    except TypeError:  # numbers in quotes, or points as pairs
        values = np.asarray(values, float).ravel().tolist()
        total = sum(values)
    if not isfinite(total):
        raise ValueError("a number is not finite")
    return values


def _polygons(parts: list[Any], size: Size, name: str, findings: Findings) -> list[list[float]]:
    if not isinstance(parts[0], list) or (len(parts[0]) == 2 and all(len(part) == 2 for part in parts)):
        parts = [parts]  # one polygon, written without the outer list
    polygons = [part for part in map(_numbers, parts) if len(part) >= 6]
    farthest = 10 * max(size)
    for polygon in polygons:
        if len(polygon) % 2:
            raise ValueError("a polygon has an odd count of coordinates")
        if hypot(*polygon) > farthest and max(map(abs, polygon)) > farthest:  # the first is quicker
            raise ValueError("a polygon lies far outside its image")
    if 0 < len(polygons) < len(parts):
        findings.note("Parts of masks have under three points and are left out.", name)
    return polygons


def _run_lengths(mask: dict[str, Any], size: Size) -> dict[str, Any]:
    width, height = size
    if list(mask["size"]) != [height, width]:
        raise ValueError(f"its mask has the size {mask['size']}, and its image [{height}, {width}]")
    counts = mask["counts"]
    if not isinstance(counts, str):
        counts = [int(count) for count in counts]
        if sum(counts) != width * height or min(counts) < 0:
            raise ValueError("its mask's counts do not add up to the image")
    return dict(size=[height, width], counts=counts)


def _measure(mask: Mask, size: Size) -> tuple[list[float], float]:
    """The box and area of a mask."""
    if isinstance(mask, list):
        encoded = rle.merge(rle.frPyObjects(mask, size[1], size[0]))
    else:
        encoded = mask if isinstance(mask["counts"], str) else rle.frPyObjects(mask, size[1], size[0])
    return rle.toBbox(encoded).tolist(), float(rle.area(encoded))


def _overlap(box: list[float], other: list[float]) -> float:
    """The share of `box` that lies in `other`."""
    sides = [min(box[n] + box[n + 2], other[n] + other[n + 2]) - max(box[n], other[n]) for n in (0, 1)]
    return max(sides[0], 0) * max(sides[1], 0) / (box[2] * box[3]) if box[2] * box[3] else 1


def _check_runs(mask: dict[str, Any], box: list[float], size: Size, name: str, findings: Findings) -> None:
    if _overlap(_measure(mask, size)[0], box) >= 0.5:
        return
    y, x, height, width = _measure(dict(mask, size=list(size)), size[::-1])[0]
    if _overlap([x, y, width, height], box) >= 0.5:
        findings.fault(
            "Masks lie outside their boxes, as their RLE runs go along rows. COCO's go down the columns: "
            "encode them with pycocotools.",
            name,
        )
    else:
        findings.note("Masks lie mostly outside their boxes.", name)


def _turned_box(x: float, y: float, width: float, height: float, degrees: float) -> list[float]:
    """The upright box around one that is turned about its centre."""
    cos, sin = abs(np.cos(radians(degrees))), abs(np.sin(radians(degrees)))
    across, down = width * cos + height * sin, width * sin + height * cos
    return np.round([x + (width - across) / 2, y + (height - down) / 2, across, down], 6).tolist()


def _is_crowd(annotation: dict[str, Any], name: str, findings: Findings) -> bool:
    if not (annotation.get("iscrowd") or "ignore" in annotation):
        return False
    if as_flag(annotation.get("ignore")):
        return True
    if not as_flag(annotation.get("iscrowd")):
        return False
    attributes = annotation.get("attributes")
    # CVAT, known by its "occluded" attribute, sets iscrowd on every brushed mask; real crowds have is_crowd.
    if isinstance(attributes, dict) and "occluded" in attributes and not as_flag(attributes.get("is_crowd")):
        findings.note("CVAT marked brushed masks as crowds. They are read as ordinary objects.", name)
        return False
    return True


def clean_object(
    annotation: dict[str, Any], size: Size, name: str, findings: Findings
) -> dict[str, Any] | None:
    """bbox, area, iscrowd and any segmentation, or None for an empty object. A malformed one raises."""
    mask = annotation.get("segmentation")
    if mask:
        mask = _run_lengths(mask, size) if isinstance(mask, dict) else _polygons(mask, size, name, findings)
    if not mask and annotation.get("bbox") is None:
        raise ValueError("it has neither a bbox nor a mask")
    box = _numbers(annotation.get("bbox") or [0, 0, 0, 0])
    if len(box) != 4:
        raise ValueError(f"its bbox has {len(box)} numbers, not x, y, width and height")
    x, y, width, height = box
    if width < 0 or height < 0:
        findings.note("Boxes have a negative width or height, and are read as drawn backwards.", name)
        x, y, width, height = min(x, x + width), min(y, y + height), abs(width), abs(height)
    attributes = annotation.get("attributes")
    if not mask and isinstance(attributes, dict) and (degrees := float(attributes.get("rotation") or 0)):
        findings.note("Boxes are turned, as CVAT allows. Each is read as the upright box around it.", name)
        x, y, width, height = _turned_box(x, y, width, height, degrees)
    if isinstance(mask, dict) and width * height:
        _check_runs(mask, [x, y, width, height], size, name, findings)
    if mask and width * height == 0:
        x, y, width, height = _measure(mask, size)[0]
        if width * height:
            findings.note("Objects have an empty box, and take their mask's.", name)
    if width * height == 0 or x >= size[0] or y >= size[1] or x + width <= 0 or y + height <= 0:
        findings.note("Objects are empty or lie outside their image, and are left out.", name)
        return None
    if (
        mask
        and isinstance(mask, list)
        and mask[0][0] <= 1
        and min(width, height) > 2
        and max(map(max, mask)) <= 1
    ):
        raise ValueError("its polygon is in 0-1 units, not pixels")
    area = float(annotation.get("area") or 0)
    if not area > 0:
        area = (_measure(mask, size)[1] if mask else 0) or width * height
    crowd = int(_is_crowd(annotation, name, findings))
    return dict(bbox=[x, y, width, height], area=area, iscrowd=crowd, segmentation=mask or [])
