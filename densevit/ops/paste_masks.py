"""Resizes small masks into their boxes in an image."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

PIXELS_AT_ONCE = 2**26


def paste_masks(masks: Tensor, boxes: Tensor, height: int, width: int, threshold: float) -> Tensor:
    """Probabilities [N, h, w] and corners [N, 4] to boolean [N, height, width].

    A negative threshold gives the probabilities as 0 to 255. Bilinear resizing is one matrix on each side
    of the mask. A CPU computes only the window around each box; other devices take many masks at once.
    """

    def finish(probabilities: Tensor) -> Tensor:
        return probabilities >= threshold if threshold >= 0 else (probabilities * 255).byte()

    masks, boxes = masks.float(), boxes.float().nan_to_num(0)
    windows = torch.cat([boxes[:, :2].floor() - 1, boxes[:, 2:].ceil() + 1], dim=1).clamp(
        0, max(height, width)
    )
    across = _resizing(boxes[:, 0::2], windows[:, 0::2], masks.shape[2], width)
    down = _resizing(boxes[:, 1::2], windows[:, 1::2], masks.shape[1], height).mT
    with torch.autocast(masks.device.type, enabled=False):
        rows = down @ masks
        return _in_windows(rows, across, windows, finish) if masks.is_cpu else _whole(rows, across, finish)


def _resizing(ends: Tensor, window: Tensor, cells: int, pixels: int) -> Tensor:
    """[N, cells, pixels]: each cell's share of each pixel along one axis, with zeros around the mask."""
    centres = torch.arange(pixels, device=ends.device) + 0.5
    relative = (centres - ends[:, :1]) / (ends[:, 1:] - ends[:, :1])
    relative = relative.nan_to_num(nan=-1, posinf=0.5, neginf=0.5)  # a box of no extent shows its middle
    relative = relative.where((centres > window[:, :1]) & (centres < window[:, 1:]), -1)
    distance = (relative * cells - 0.5)[:, None] - torch.arange(cells, device=ends.device)[:, None]
    return distance.abs_().neg_().add_(1).relu_()


def _in_windows(rows: Tensor, across: Tensor, windows: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
    # NumPy's zeros take no memory until they are written.
    pasted = torch.from_numpy(np.zeros((*rows.shape[:2], across.shape[2]), np.uint8)).view(
        finish(rows[:0]).dtype
    )
    for index, (left, top, right, bottom) in enumerate(windows.long().tolist()):
        pasted[index, top:bottom, left:right] = finish(rows[index, top:bottom] @ across[index, :, left:right])
    return pasted


def _whole(rows: Tensor, across: Tensor, finish: Callable[[Tensor], Tensor]) -> Tensor:
    step = max(PIXELS_AT_ONCE // (rows.shape[1] * across.shape[2]), 1)
    return torch.cat([finish(a @ b) for a, b in zip(rows.split(step), across.split(step), strict=True)])
