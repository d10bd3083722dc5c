"""Box arithmetic. The last axis holds (cx, cy, w, h) or the corners (x1, y1, x2, y2)."""

import torch
from torch import Tensor


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def xyxy_to_cxcywh(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def box_distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The L1 distance, generalised IoU and IoU of boxes with (cx, cy, w, h) on their first axis.

    The other axes broadcast. Every operation then runs along a long axis instead of one of length 2.
    """
    difference = (a - b).abs()
    (_, size_a), (_, size_b), (apart, size_difference) = a.chunk(2), b.chunk(2), difference.chunk(2)
    # Along each axis, two intervals span the longer one's length, and whatever of the shorter sticks out.
    sticking_out = apart.sub(size_difference, alpha=0.5).relu()
    total = size_a + size_b
    span = sticking_out.add(total + size_difference, alpha=0.5)
    overlap = _area((total - span).relu())
    # The tiny terms are for two boxes that both lack area.
    union = _area(size_a) + (_area(size_b) + 1e-12) - overlap
    iou = overlap / union
    return difference.sum(0), iou.addcdiv(union, _area(span) + 1e-12) - 1, iou


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height
