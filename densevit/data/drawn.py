"""Label maps drawn from objects, so that polygons can train a segmentor."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as rle

from densevit.data.cache import remembered
from densevit.data.coco_file import region_of, unpack_objects
from densevit.data.formats.common import IGNORED


class Drawing(NamedTuple):
    """Pixels outside every object have the first label. An object without a mask is an ignored box."""

    packed: bytes
    width: int
    height: int
    labels: dict[str, int]
    in_order: bool  # a later object covers an earlier one; otherwise a class of small objects lies on top

    def draw(self) -> np.ndarray:
        objects = unpack_objects(self.packed, self.labels)
        if not self.in_order:
            areas = defaultdict(list)
            for found in objects:
                areas[found["label"]].append(found["area"])
            largest = {label: max(own) for label, own in areas.items()}
            objects.sort(
                key=lambda found: (-largest[found["label"]], found["label"], bool(found["segmentation"]))
            )
        canvas = np.zeros((self.height, self.width), np.min_scalar_type(max(self.labels.values())), order="F")
        for label, group in groupby(
            objects, lambda o: o["label"] if o["segmentation"] else self.labels[IGNORED]
        ):
            masks = [mask for found in group for mask in as_runs(region_of(found), self.height, self.width)]
            canvas[rle.decode(rle.merge(masks)).view(bool)] = label
        return np.ascontiguousarray(canvas)


def as_runs(mask: Any, height: int, width: int) -> list[Any]:
    """The run-length encoded parts of a COCO `segmentation`."""
    if isinstance(mask, list):
        return rle.frPyObjects(mask, height, width)
    return [mask if isinstance(mask["counts"], str) else rle.frPyObjects(mask, height, width)]


def count_pixels(kind: str, root: str, drawings: Sequence[Drawing]) -> list[dict[int, int]]:
    """Each drawing's pixels by label. Only new and changed ones are drawn."""
    keys = [hashlib.sha256(each.packed + repr(each[1:]).encode()).digest() for each in drawings]

    def count(drawing: Drawing) -> dict[int, int]:
        return {label: int(n) for label, n in enumerate(np.bincount(drawing.draw().ravel())) if n}

    def refresh(stored: dict | None) -> dict:
        known = stored or {}
        if all(key in known for key in keys):
            return known
        return {key: known.get(key) or count(each) for key, each in zip(keys, drawings, strict=True)}

    known = remembered(kind, root, refresh)
    return [known[key] for key in keys]
