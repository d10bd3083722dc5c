"""Greedy suppression with no wait for the device and no matrix in memory. A program takes one set."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BOXES = 64  # larger blocks spill registers


def nms_mask(boxes: Tensor, classes: Tensor, threshold: float) -> Tensor:
    sets, count = classes.shape
    remaining = classes.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
    _suppress[(sets,)](boxes.float().contiguous(), remaining, count, threshold, BOXES=BOXES, num_warps=8)
    return remaining >= 0


@triton.jit(do_not_specialize=["count"])
def _suppress(boxes, classes, count, threshold, BOXES: tl.constexpr):
    """Settles one block of boxes after another, and sets the class of those that it suppresses to -1."""
    boxes += tl.program_id(0).to(tl.int64) * count * 4
    classes += tl.program_id(0).to(tl.int64) * count
    lane = tl.arange(0, BOXES)
    for start in range(0, count, BOXES):
        own = start + lane
        block = _load(boxes, classes, own[None, :], count)
        hit = tl.zeros((BOXES, BOXES), tl.int1)
        for earlier in range(0, start, BOXES):
            hit |= _overlaps(_load(boxes, classes, (earlier + lane)[:, None], count), block, threshold)
        candidate = tl.max(hit.to(tl.int32), 0) == 0
        within = _overlaps(_load(boxes, classes, own[:, None], count), block, threshold)
        within &= lane[:, None] < lane[None, :]
        # A box stays unless an earlier one that stays overlaps it. Each sweep settles at least one more.
        kept, changes = candidate, 1
        while changes > 0:
            swept = candidate & (tl.max((within & kept[:, None]).to(tl.int32), 0) == 0)
            kept, changes = swept, tl.sum((swept != kept).to(tl.int32))
        tl.store(classes + own, -1, (own < count) & ~kept)
        tl.debug_barrier()  # other threads read that next


@triton.jit
def _load(boxes, classes, index, count):
    live, box = index < count, boxes + 4 * index
    left, top = tl.load(box, live, other=0.0), tl.load(box + 1, live, other=0.0)
    right, bottom = tl.load(box + 2, live, other=0.0), tl.load(box + 3, live, other=0.0)
    return left, top, right, bottom, tl.load(classes + index, live, other=-1)


@triton.jit
def _overlaps(first, second, threshold):
    left, top, right, bottom, label = first
    left2, top2, right2, bottom2, label2 = second
    inner = tl.maximum(tl.minimum(right, right2) - tl.maximum(left, left2), 0.0)
    inner *= tl.maximum(tl.minimum(bottom, bottom2) - tl.maximum(top, top2), 0.0)
    union = (right - left) * (bottom - top) + (right2 - left2) * (bottom2 - top2) - inner
    return (inner > 0) & (inner > threshold * union) & (label == label2)
