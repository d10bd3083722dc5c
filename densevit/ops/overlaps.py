"""Intersection over union, and non-maximum suppression of many sets of boxes at once."""

import torch
import torchvision
from torch import Tensor

from densevit.ops import backend
from densevit.ops.onnx import boxes as onnx

BOXES_AT_ONCE = 2**15  # on a GPU, where torchvision holds a bit for each pair


def pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """[..., N, 4] and [..., M, 4] corners to [..., N, M]. It works in place, and has no gradient."""
    left, top, right, bottom = first[..., None].unbind(-2)
    left2, top2, right2, bottom2 = second.mT.contiguous()[..., None, :, :].unbind(-2)
    inner = torch.minimum(right, right2).sub_(torch.maximum(left, left2)).relu_()
    inner *= torch.minimum(bottom, bottom2).sub_(torch.maximum(top, top2)).relu_()
    union = (right - left) * (bottom - top) + (right2 - left2) * (bottom2 - top2)
    return inner.div_(union.sub_(inner).clamp_(min=1e-6))


def nms_mask(boxes: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """Which boxes greedy suppression keeps within each set and class, [sets, N].

    Each set in `boxes` [sets, N, 4] is in order of falling score. A negative class leaves its box out.
    """
    if backend.is_exporting():
        return onnx.nms_mask(boxes, classes, threshold)
    if backend.uses_kernel(nms_mask, boxes, classes, threshold):
        from densevit.ops.triton import nms as kernel

        return kernel.nms_mask(boxes, classes, threshold)
    # A CPU compares every pair of a call, and a GPU makes the host wait for each call.
    step = 1 if boxes.is_cpu else max(BOXES_AT_ONCE // boxes.shape[1], 1)
    parts = zip(boxes.split(step), classes.split(step), strict=True)
    return torch.cat([_shifted_nms(*part, threshold) for part in parts])


def _shifted_nms(boxes: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """One call for all: classes are moved apart along x and sets along y. Boxes left out lose their area."""
    valid = classes >= 0
    boxes = boxes.where(valid[..., None], 0).nan_to_num(0, 0, 0)
    boxes = boxes.double() if boxes.is_cpu else boxes  # most GPUs are slow in it, and round as mmcv does
    sets = torch.arange(len(boxes), device=boxes.device)[:, None].expand_as(classes)
    boxes = boxes + torch.stack([classes, sets] * 2, dim=2) * (boxes.max() - boxes.min() + 1)
    ranks = torch.arange(valid.numel(), 0, -1, device=boxes.device, dtype=boxes.dtype)
    kept = torchvision.ops.nms(boxes.flatten(0, 1), ranks, threshold)
    return valid & valid.new_zeros(valid.numel()).index_fill_(0, kept, True).view_as(valid)
