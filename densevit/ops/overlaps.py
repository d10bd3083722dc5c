"""Intersection over union, and non-maximum suppression of many sets of boxes at once."""

import numpy as np
import torch
import torchvision
from torch import Tensor

PAIRS_AT_ONCE = 2**26
FIRST_SWEEPS = 24


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., N, 4] and [..., M, 4] corners to [..., N, M]. It works in place, and has no gradient."""
    left, top, right, bottom = first[..., None].unbind(-2)
    left2, top2, right2, bottom2 = second.mT.contiguous()[..., None, :, :].unbind(-2)
    inner = torch.minimum(right, right2).sub_(torch.maximum(left, left2)).relu_()
    inner *= torch.minimum(bottom, bottom2).sub_(torch.maximum(top, top2)).relu_()
    union = (right - left) * (bottom - top) + (right2 - left2) * (bottom2 - top2)
    return inner.div_(union.sub_(inner).clamp_(min=1e-6))


def survivors(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """Which of the `valid` boxes greedy suppression keeps, [sets, N].

    Each set in `boxes` [sets, N, 4] is in order of falling score.
    """
    return (_set_by_set if boxes.is_cpu else _by_sweeps)(boxes, valid, threshold)


def _set_by_set(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    kept = np.zeros(valid.shape, bool)
    for row, corners, flags in zip(kept, boxes.numpy(), valid.numpy(), strict=True):
        (indices,) = flags.nonzero()
        candidates = torch.from_numpy(corners[indices])
        ranks = torch.from_numpy(-indices.astype(corners.dtype))
        row[indices[torchvision.ops.nms(candidates, ranks, threshold).numpy()]] = True
    return torch.from_numpy(kept)


def _by_sweeps(boxes: Tensor, valid: Tensor, threshold: float) -> Tensor:
    """A box stays unless an earlier one that stays overlaps it.

    Each sweep applies that rule to all boxes, and settles at least one more of them for good, so the only
    fixed point is the greedy result. The host waits once for each check, and checks ever more rarely.
    """
    sets, count, _ = boxes.shape
    suppresses = boxes.new_empty(sets, count, count, dtype=torch.half if boxes.is_cuda else torch.float32)
    step = max(PAIRS_AT_ONCE // count**2, 1)
    for part, target in zip(boxes.split(step), suppresses.split(step), strict=True):
        target.copy_((pairwise_iou(part, part) > threshold).triu_(1))
    kept = candidates = valid[:, None].to(suppresses.dtype)
    sweeps = FIRST_SWEEPS
    while True:
        with torch.autocast(boxes.device.type, enabled=False):
            for _ in range(sweeps):
                before, kept = kept, torch.baddbmm(candidates, kept, suppresses, alpha=-1).relu_()
        if torch.equal(before, kept):
            return kept[:, 0].bool()
        sweeps *= 2
