"""Resizes small masks into their boxes in an image."""

import torch
from torch import Tensor

from densevit.ops import backend
from densevit.ops.cpu.paste_masks import paste_windows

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
        if backend.is_eager_cpu(masks):
            return paste_windows(rows, across, windows, finish)
        step = max(PIXELS_AT_ONCE // (height * width), 1)
        return torch.cat([finish(a @ b) for a, b in zip(rows.split(step), across.split(step), strict=True)])


def _resizing(ends: Tensor, window: Tensor, cells: int, pixels: int) -> Tensor:
    """[N, cells, pixels]: each cell's share of each pixel along one axis, with zeros around the mask."""
    centres = torch.arange(pixels, device=ends.device) + 0.5
    relative = (centres - ends[:, :1]) / (ends[:, 1:] - ends[:, :1])
    relative = relative.nan_to_num(nan=-1, posinf=0.5, neginf=0.5)  # a box of no extent shows its middle
    relative = relative.where((centres > window[:, :1]) & (centres < window[:, 1:]), -1)
    distance = (relative * cells - 0.5)[:, None] - torch.arange(cells, device=ends.device)[:, None]
    return distance.abs_().neg_().add_(1).relu_()
