"""Convolutions of enlarged maps, as products at each map's own resolution."""

from collections.abc import Sequence

import torch
from torch import Tensor


def enlarged_sum(
    maps: Sequence[Tensor], kernels: Sequence[Tensor], size: Sequence[int], align_corners: bool
) -> Tensor:
    """The sum of conv(resize(map), kernel) on NCHW maps: the taps, a product across, and one down for all."""
    (height, width), outputs, side = size, int(kernels[0].shape[0]), int(kernels[0].shape[2])
    rows, down = [], []
    for coarse, kernel in zip(maps, kernels, strict=True):
        tokens = coarse.permute(0, 2, 3, 1)
        batch, h, w, _ = tokens.shape
        across = _shifted_resize(w, width, side, align_corners).flatten(1)
        for row in range(side):
            taps = tokens @ kernel[:, :, row].permute(1, 2, 0).flatten(1)
            rows.append(across @ taps.reshape(batch, h, -1, outputs))
        down.append(_shifted_resize(h, height, side, align_corners).transpose(1, 2).flatten(1))
    total = torch.cat(down, dim=1) @ torch.cat(rows, dim=1).flatten(2)
    return total.reshape(-1, height, width, outputs).permute(0, 3, 1, 2)


def _shifted_resize(source: int, target: int, side: int, align_corners: bool) -> Tensor:
    """[target, source, side]: a cell's share in the resized pixel that each tap reads."""
    cells, pixels = torch.arange(source).float(), torch.arange(target).float()
    last_cell, last_pixel = cells[-1], pixels[-1]
    read = pixels[:, None, None] + (torch.arange(side) - side // 2)
    if align_corners:
        position = read * (last_cell / last_pixel.clamp(min=1))
    else:
        position = torch.minimum((read + 0.5) * ((last_cell + 1) / (last_pixel + 1)) - 0.5, last_cell).relu()
    return (1 - (position - cells[:, None]).abs()).relu() * ((read >= 0) & (read <= last_pixel))
