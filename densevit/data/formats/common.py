"""What the readers give, and the shapes that several formats share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

Size = tuple[int, int]  # width, height
Object = dict[str, Any]  # a COCO annotation without ids, and with its class as "name"
UNNAMED = "object"
IGNORED = "__ignore__"  # labelme's name for a region that is of no class
_CORNERS = 48


class Labelled(NamedTuple):
    objects: list[Object]
    size: Size | None = None  # of the image that they were drawn on, if the file says


def as_coco(images: Sequence[tuple[str, Labelled]], names: Sequence[str] = ()) -> dict[str, Any]:
    """Categories are `names`, then the others in the order of the alphabet."""
    used = {found["name"] for _, labelled in images for found in labelled.objects}
    ids = {name: key for key, name in enumerate(dict.fromkeys([*names, *sorted(used)]), 1)}
    entries, annotations = [], []
    for key, (file, (objects, size)) in enumerate(images, 1):
        entries.append(
            dict(id=key, file_name=file, **dict(zip(("width", "height"), size or (), strict=False)))
        )
        annotations += [
            dict(found, id=f"{number} of {file}", image_id=key, category_id=ids[found["name"]])
            for number, found in enumerate(objects, 1)
        ]
    categories = [dict(id=key, name=name) for name, key in ids.items()]
    return dict(images=entries, annotations=annotations, categories=categories)


def box(name: str, left: float, top: float, right: float, bottom: float) -> Object:
    return dict(name=name, bbox=[min(left, right), min(top, bottom), abs(right - left), abs(bottom - top)])


def box_of(name: str, form: str, x: float, y: float, across: float, down: float) -> Object:
    """From two "corners", or from a "corner" or the "centre" and the size. It says if it is "backwards"."""
    if form == "centre":
        x, y = x - across / 2, y - down / 2
    right, bottom = (across, down) if form == "corners" else (x + across, y + down)
    return dict(box(name, x, y, right, bottom), backwards=right < x or bottom < y)


def outlined(name: str, polygons: Sequence[Any]) -> Object:
    """Each polygon is a sequence of x and y."""
    parts = [np.asarray(polygon, float).reshape(-1, 2) for polygon in polygons]
    points = np.vstack(parts)
    corners = [*points.min(0).tolist(), *points.max(0).tolist()] if len(points) else [0] * 4
    return dict(box(name, *corners), segmentation=[part.ravel().tolist() for part in parts])


def painted(name: str, inside: np.ndarray) -> Object:
    """From a bool mask of the image's size."""
    encoded = rle.encode(np.asfortranarray(inside).view(np.uint8))
    mask = dict(size=list(inside.shape), counts=encoded["counts"].decode())
    return dict(name=name, bbox=rle.toBbox(encoded).tolist(), segmentation=mask)


def joined(parts: Sequence[Object], size: Size) -> Object:
    """One object from several with masks."""
    if len(parts) == 1:
        return parts[0]
    masks = [part["segmentation"] for part in parts]
    polygons = [polygon for mask in masks if isinstance(mask, list) for polygon in mask]
    if not (encoded := [mask for mask in masks if isinstance(mask, dict)]):
        return outlined(parts[0]["name"], polygons)
    if polygons := [polygon for polygon in polygons if len(polygon) >= 6]:
        encoded += rle.frPyObjects(polygons, size[1], size[0])
    return painted(parts[0]["name"], rle.decode(rle.merge(encoded)) > 0)


def turned(points: Any, centre: Sequence[float], radians: float) -> np.ndarray:
    """`points` are from the centre. A positive angle turns clockwise on the screen."""
    cos, sin = np.cos(radians), np.sin(radians)
    return np.asarray(points, float) @ np.array([[cos, sin], [-sin, cos]]) + centre


def ellipse(centre: Sequence[float], across: float, down: float, radians: float = 0) -> np.ndarray:
    angles = np.linspace(0, 2 * np.pi, _CORNERS, endpoint=False)
    return turned(np.column_stack([across * np.cos(angles), down * np.sin(angles)]), centre, radians)


def rectangle(centre: Sequence[float], width: float, height: float, radians: float = 0) -> np.ndarray:
    signs = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
    return turned(signs * (width / 2, height / 2), centre, radians).round(6)
