"""Positions on a grid of tokens, as sinusoids, tables or offsets."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def sincos(tokens: Tensor) -> Tensor:
    """The H x W x C encoding for B x H x W x C tokens: rows in the first half of C, columns in the second."""
    _, height, width, channels = tokens.shape
    dtype = torch.promote_types(tokens.dtype, torch.float32)
    frequencies = 10000 ** (-4 / channels * torch.arange(channels // 4, dtype=dtype, device=tokens.device))

    def along(length: int) -> Tensor:
        angles = torch.arange(length, dtype=dtype, device=tokens.device)[:, None] * frequencies
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    return join_axes(along(height), along(width))


def learned_table(rows: int, width: int) -> nn.Parameter:
    """1 x rows x width, for positions or for extra tokens."""
    return nn.Parameter(0.02 * torch.randn(1, rows, width))


def resize_table(
    table: Tensor, grid: tuple[int, int], new_grid: tuple[int, int], antialias: bool = False
) -> Tensor:
    """A learned 1 x N x C table for another grid, by bicubic interpolation."""
    planes = table.mT.unflatten(2, grid).to(torch.promote_types(table.dtype, torch.float32))
    if antialias:  # as products, since torch's own operation does not export
        down, across = (cubic_filter(old, new, planes) for old, new in zip(grid, new_grid, strict=True))
        planes = down @ planes @ across.T
    else:
        planes = F.interpolate(planes, new_grid, mode="bicubic", align_corners=False)
    return planes.flatten(2).mT.to(table.dtype)


def cubic_filter(old: int, new: int, like: Tensor) -> Tensor:
    """The new x old weights of Keys' cubic with a = -0.5, which widens where it shrinks an axis."""
    sources, targets = (torch.arange(n, dtype=like.dtype, device=like.device) + 0.5 for n in (old, new))
    step = old / (targets[-1] + 0.5)
    d = (sources - step * targets[:, None]).abs() / step.clamp(min=1)
    weights = torch.where(d < 1, (1.5 * d - 2.5) * d * d + 1, 0.5 * (1 - d) * (2 - d).clamp(min=0) ** 2)
    return weights / weights.sum(1, keepdim=True)


def join_axes(rows: Tensor, columns: Tensor) -> Tensor:
    """... x H x A and ... x W x B to ... x H x W x (A + B)."""
    grid = (*rows.shape[:-1], columns.shape[-2], -1)
    return torch.cat([rows.unsqueeze(-2).expand(grid), columns.unsqueeze(-3).expand(grid)], -1)


def offset_index(length: int, reach: int, device: torch.device) -> Tensor:
    """For each query and key on an axis, the row of a table that covers offsets from -reach to reach."""
    place = torch.arange(length, device=device)
    return (place - place[:, None]).clamp(-reach, reach) + reach
