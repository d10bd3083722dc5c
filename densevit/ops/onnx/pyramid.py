"""A convolution of an enlarged map, as products at the map's own resolution."""

import torch
from torch import Tensor


def add_enlarged(fine: Tensor, coarse: Tensor, align_corners: bool, kernel: Tensor) -> Tensor:
    """fine + conv(resize(coarse), kernel) on NCHW maps: the taps, then one product along each axis.

    The sum has its channels last, as the products do, so that no map is transposed between two levels.
    """
    outputs, side = int(kernel.shape[0]), int(kernel.shape[2])
    fine, tokens = fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1)
    (batch, h, w, _), (_, height, width, _) = tokens.shape, fine.shape
    across = _shifted_resize(w, width, side, align_corners).flatten(1)
    rows = [
        across @ (tokens @ kernel[:, :, row].permute(1, 2, 0).flatten(1)).reshape(batch, h, -1, outputs)
        for row in range(side)
    ]
    down = _shifted_resize(h, height, side, align_corners).transpose(1, 2).flatten(1)
    total = down @ torch.cat(rows, dim=1).flatten(2)
    return (fine + total.reshape(batch, height, width, outputs)).permute(0, 3, 1, 2)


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
