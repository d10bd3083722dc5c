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
    size_a, size_b, (apart, size_difference) = a[2:], b[2:], difference.chunk(2)
    # Along each axis, two intervals span the longer one's length, or more if the shorter sticks out.
    total = size_a + size_b
    span = torch.maximum(size_difference / 2, apart).add(total, alpha=0.5)
    overlap = _area((total - span).relu())
    # Only two boxes that both lack area reach these floors.
    union = (_area(size_a) + _area(size_b) - overlap).clamp(min=1e-12)
    iou = overlap / union
    return difference.sum(0), iou + union / _area(span).clamp(min=1e-12) - 1, iou


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height
