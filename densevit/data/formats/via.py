"""The VGG Image Annotator's JSON, project and CSV files, of versions 1 and 2."""

import json
import re
from typing import Any

from densevit.data.formats.common import IGNORED, UNNAMED, Labelled, Object, box, ellipse, outlined
from densevit.data.sources.source import Source
from densevit.data.text import read_json, read_lines, read_table

SHAPE_COLUMN = re.compile("shape[_ ]attributes", re.IGNORECASE)
Region = tuple[dict[str, Any], dict[str, Any]]  # its shape and its attributes


def read_regions(path: str) -> dict[str, list[Region]]:
    """By the name of their image."""
    if path.lower().endswith(".csv"):
        return _read_table(path)
    images: dict[str, list[Region]] = {}
    content = read_json(path)
    content = content.get("_via_img_metadata", content) if isinstance(content, dict) else content
    for image in _values(content):
        regions = [
            (r["shape_attributes"], r.get("region_attributes") or {}) for r in _values(image["regions"]) if r
        ]
        images.setdefault(image["filename"], []).extend(regions)
    return images


def _read_table(path: str) -> dict[str, list[Region]]:
    titles, rows = read_table(read_lines(path), SHAPE_COLUMN.search)
    if not titles:
        raise ValueError("it has no column region_shape_attributes")
    images: dict[str, list[Region]] = {}
    for row in rows:
        if text := row.get("region_shape_attributes"):  # an image without regions has {}
            shape, attributes = json.loads(text), json.loads(row.get("region_attributes") or "{}")
            images.setdefault(row["filename"], []).extend([(shape, attributes)] if shape else [])
    return images


def read_via(path: str, source: Source) -> dict[str, Labelled]:
    """A region that lacks the attribute is of no class."""

    def name(attributes: dict[str, Any]) -> str:
        return (text_of(attributes.get(source.attribute)) or IGNORED) if source.attribute else UNNAMED

    return {
        file: Labelled([_object(shape, name(attributes)) for shape, attributes in regions])
        for file, regions in read_regions(path).items()
    }


def text_of(value: Any) -> str:
    """An attribute is a text, or check boxes."""
    if isinstance(value, dict):
        value = " ".join(sorted(name for name, ticked in value.items() if ticked))
    return "" if value is None else str(value).strip()


def _values(items: Any) -> Any:
    return items.values() if isinstance(items, dict) else items


def _object(shape: dict[str, Any], name: str) -> Object:
    if shape["name"] == "rect":
        x, y, width, height = (float(shape[key]) for key in ("x", "y", "width", "height"))
        return box(name, x, y, x + width, y + height)
    if shape["name"] in ("circle", "ellipse"):
        across, down = (float(shape.get(key) or shape.get("r", 0)) for key in ("rx", "ry"))
        centre = float(shape["cx"]), float(shape["cy"])
        return outlined(name, [ellipse(centre, across, down, float(shape.get("theta", 0)))])
    # People close a polyline by hand. A point has no area, and is left out as empty.
    return outlined(name, [[*zip(shape.get("all_points_x", ()), shape.get("all_points_y", ()), strict=True)]])
