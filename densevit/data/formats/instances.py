"""Masks in which each object has a number or a colour of its own, on a background of 0."""

import numpy as np
from pycocotools import mask as rle

from densevit.data.formats.common import UNNAMED, Labelled, Size
from densevit.data.masks import find_runs, read_codes
from densevit.data.sources.source import Source

# Cityscapes' instanceIds are 1000 times these, plus the object's number.
_CITYSCAPES = {
    **{24: "person", 25: "rider", 26: "car", 27: "truck"},
    **{28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle"},
}


def read_instances(path: str, size: Size, source: Source) -> Labelled:
    codes = read_codes(path)
    height, width = codes.shape
    distinct, which, lengths = find_runs(codes.T)  # COCO's runs go down the columns
    ends = np.cumsum(lengths)
    runs = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which))[:-1])
    # After a few numbers, as in VOC, 255 outlines the objects.
    outline = (
        255 if distinct[-1] == 255 and len(distinct) > 2 and 1 in distinct and 254 not in distinct else 0
    )
    is_cityscapes = path.endswith("_instanceIds.png") and ("_gtFine_" in path or "_gtCoarse_" in path)
    objects = []
    for code, own in zip(distinct.tolist(), runs, strict=True):
        name = _CITYSCAPES.get(code // 1000 or code) if is_cityscapes else (*source.names, UNNAMED)[0]
        if name and code not in (0, outline):
            edges = np.column_stack([ends[own] - lengths[own], ends[own]]).ravel()
            counts = np.trim_zeros(np.diff(edges, prepend=0, append=codes.size), "b").tolist()
            encoded = rle.frPyObjects(dict(size=[height, width], counts=counts), height, width)
            mask = dict(size=[height, width], counts=encoded["counts"].decode())
            box, crowd = rle.toBbox(encoded).tolist(), is_cityscapes and code < 1000
            objects.append(dict(name=name, bbox=box, segmentation=mask, ignore=crowd))
    return Labelled(objects, (width, height))
