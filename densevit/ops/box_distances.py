"""The L1 distance and generalised IoU (Rezatofighi et al., 2019) of boxes."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops import backend


def box_distances(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The L1 distance, generalised IoU and IoU of boxes with (cx, cy, w, h) on their first axis.

    The other axes broadcast. Every operation then runs along a long axis instead of one of length 2.
    """
    if a.requires_grad and not (b.requires_grad or backend.is_plain() or torch.compiler.is_compiling()):
        return _Distances.apply(a, b)
    return _distances(a, b)[:3]


def _distances(a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The three results, and then the steps that their gradients need."""
    offset = a - b
    difference = offset.abs()
    size_a, size_b, (apart, size_difference) = a[2:], b[2:], difference.chunk(2)
    # Along each axis, two intervals span the longer one's length, and whatever of the shorter sticks out.
    sticking_out, total = apart.sub(size_difference, alpha=0.5).relu_(), size_a + size_b
    span = sticking_out.add(total + size_difference, alpha=0.5)
    shared = (total - span).relu_()
    overlap = _area(shared)
    # The tiny terms are for two boxes that both lack area.
    union, hull = _area(size_a) + (_area(size_b) + 1e-12) - overlap, _area(span) + 1e-12
    iou, filled = overlap / union, union / hull
    steps = (offset, size_a, sticking_out, span, shared, union, hull, filled)
    return difference.sum(0), iou + filled - 1, iou, *steps


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind()
    return width * height


class _Distances(torch.autograd.Function):
    """The gradient for `a`, in a third of autograd's steps. For a few boxes, each costs only its launch."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
        results = _distances(a, b)
        ctx.save_for_backward(*results[2:])
        return results[:3]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_l1: Tensor, by_giou: Tensor, by_iou: Tensor) -> tuple[Tensor, None]:
        iou, offset, size, sticking_out, span, shared, union, hull, filled = ctx.saved_tensors
        by_overlap, by_filled = (by_giou + by_iou) / union, by_giou / hull
        by_union = by_filled - by_overlap * iou
        by_shared = (by_overlap - by_union) * shared.flip(0) * shared.sign()
        by_span = -by_filled * filled * span.flip(0) - by_shared
        by_apart = by_span * sticking_out.sign()
        grad = (torch.cat([by_apart, (by_span - by_apart) * 0.5]) + by_l1) * offset.sign()
        grad[2:].add_(by_shared.add(by_span, alpha=0.5) + by_union * size.flip(0))
        return grad, None
