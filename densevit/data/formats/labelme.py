"""The JSON file that labelme, and the tools that follow it, save beside each image."""

import base64
import io
import math
from collections import defaultdict
from typing import Any

import numpy as np
from PIL import Image

from densevit.data.formats.common import Labelled, Object, Size, ellipse, joined, outlined, painted, rectangle
from densevit.data.sources.source import Source
from densevit.data.text import read_json

_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def read_labelme(path: str, size: Size, source: Source) -> Labelled:
    content = read_json(path)
    drawn_on = int(content.get("imageWidth") or size[0]), int(content.get("imageHeight") or size[1])
    groups = defaultdict(list)  # shapes with one label and group are the parts of one object
    for index, shape in enumerate(content["shapes"]):
        group, shape["points"] = shape.get("group_id"), np.asarray(shape["points"], float)
        if not shape["label"] and shape["label"] != 0:
            raise ValueError(f"its shape number {index + 1} has no label")
        if not np.isfinite(shape["points"]).all():
            raise ValueError(f"its shape number {index + 1} has a point that is not a number")
        groups[str(shape["label"]).strip(), (index,) if group is None else group].append(shape)
    return Labelled([_object(name, shapes, size) for (name, _), shapes in groups.items()], drawn_on)


def _object(name: str, shapes: list[dict[str, Any]], size: Size) -> Object:
    kinds = [shape.get("shape_type") or "polygon" for shape in shapes]
    drawn = [(k, shape) for k, shape in zip(kinds, shapes, strict=True) if k not in (*_WITHOUT_AREA, "mask")]
    found = outlined(name, [_outline(kind, shape["points"]) for kind, shape in drawn] or [[]])
    if "mask" not in kinds:
        return dict(found, segmentation=[]) if kinds == ["rectangle"] else found
    canvas = Image.new("1", size)
    for shape in (shape for shape in shapes if shape.get("shape_type") == "mask"):
        patch = Image.open(io.BytesIO(base64.b64decode(shape["mask"]))).convert("L").point(bool, "1")
        canvas.paste(1, (int(shape["points"][0][0]), int(shape["points"][0][1])), patch)
    return joined([found, painted(name, np.asarray(canvas.convert("L")) > 0)], size)


def _outline(kind: str, points: np.ndarray) -> Any:
    if kind == "circle":
        return ellipse(points[0], *[math.dist(*points)] * 2)
    if kind == "rectangle" and len(points) == 2:
        return rectangle(np.mean(points, 0), *np.ptp(points, 0))
    return points
