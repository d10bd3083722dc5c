"""A convolution of an enlarged map, as products at the map's own resolution."""

import torch
from torch import Tensor


def enlarged_convolution(coarse: Tensor, kernel: Tensor, size: torch.Size, align_corners: bool) -> Tensor:
    """conv(resize(coarse, size), kernel) on NCHW maps: the taps, then one product along each axis."""
    outputs, side = int(kernel.shape[0]), int(kernel.shape[2])
    (batch, _, h, w), (height, width) = coarse.shape, size
    tokens = coarse.permute(0, 2, 3, 1)
    across = _shifted_resize(w, width, side, align_corners).flatten(1)
    rows = [
        across @ (tokens @ kernel[:, :, row].permute(1, 2, 0).flatten(1)).reshape(batch, h, -1, outputs)
        for row in range(side)
    ]
    down = _shifted_resize(h, height, side, align_corners).transpose(1, 2).flatten(1)
    total = down @ torch.cat(rows, dim=1).flatten(2)
    return total.reshape(batch, height, width, outputs).permute(0, 3, 1, 2)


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
