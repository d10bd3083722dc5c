"""Box arithmetic. The last axis holds (cx, cy, w, h) or the corners (x1, y1, x2, y2)."""

import torch
from torch import Tensor


def cxcywh_to_xyxy(boxes: Tensor) -> Tensor:
    centre, size = boxes.chunk(2, dim=-1)
    return torch.cat([centre - size / 2, centre + size / 2], dim=-1)


def xyxy_to_cxcywh(corners: Tensor) -> Tensor:
    low, high = corners.chunk(2, dim=-1)
    return torch.cat([(low + high) / 2, high - low], dim=-1)


def l1_and_giou(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The L1 distance and the generalised IoU of (cx, cy, w, h) boxes, whose other axes broadcast."""
    # With the coordinates first, every operation below runs along a long axis instead of one of length 2.
    a, b = a.movedim(-1, 0).contiguous(), b.movedim(-1, 0).contiguous()
    difference = (a - b).abs()
    (_, size_a), (_, size_b), (apart, size_difference) = a.chunk(2), b.chunk(2), difference.chunk(2)
    # Along each axis, two intervals span the longer one's length, or more if the shorter sticks out.
    total = size_a + size_b
    span = torch.maximum(size_difference / 2, apart) + total / 2
    overlap = _area((total - span).clamp(min=0))
    # Only two boxes that both lack area reach these floors.
    union = (_area(size_a) + _area(size_b) - overlap).clamp(min=1e-12)
    hull = _area(span).clamp(min=1e-12)
    return difference.sum(0), overlap / union + union / hull - 1


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height
