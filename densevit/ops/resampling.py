"""Bilinear resizing as one matrix per axis.

In this form resizes, shifts, crops and flips compose into a single matrix, any part of the result can be
computed alone, and the gradient is a product with the transpose.
"""

from math import isqrt
from typing import NamedTuple

import torch
from torch import Tensor


def scale_and_offset(source: int, target: int, align_corners: bool) -> tuple[float, float]:
    """Resized position i reads the source at max(i * scale + offset, 0)."""
    if align_corners:
        return (source - 1) / max(target - 1, 1), 0.0
    return source / target, source / target / 2 - 0.5


def resize_rows(matrix: Tensor, target: int, align_corners: bool) -> Tensor:
    """Follows the map `matrix` [N, source] by a resize from N to `target`."""
    length = matrix.shape[0]
    scale, offset = scale_and_offset(length, target, align_corners)
    position = (torch.arange(target, dtype=matrix.dtype, device=matrix.device) * scale + offset).clamp(min=0)
    before = position.long().clamp(max=length - 1)
    after = (before + 1).clamp(max=length - 1)
    return torch.lerp(matrix[before], matrix[after], (position - before)[:, None])


def resize_matrix(
    source: int,
    target: int,
    align_corners: bool,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Tensor:
    """[target, source]: what F.interpolate does along one axis."""
    identity = torch.eye(source, dtype=torch.promote_types(dtype, torch.float32), device=device)
    return resize_rows(identity, target, align_corners).to(dtype)


class Band(NamedTuple):
    """Some rows of a matrix, and the span of columns outside which they are zero."""

    rows: slice
    columns: slice


def bands(matrix: Tensor, height: int) -> list[Band]:
    """Cuts a host matrix into bands of `height` rows, so that a product's cost grows with the rows alone."""
    result = []
    for start in range(0, len(matrix), height):
        rows = slice(start, min(start + height, len(matrix)))
        used = (matrix[rows].numpy() != 0).any(0).nonzero()[0].tolist() or [0]
        result.append(Band(rows, slice(used[0], used[-1] + 1)))
    return result


def tile_side(logits: Tensor) -> int:
    """The side of a tile of resized NCHW logits that suits a CPU's cache, or keeps a GPU busy."""
    side = isqrt((2**20 if logits.is_cpu else 2**25) // (logits.shape[0] * logits.shape[1]))
    return 64 * max(round(side / 64), 1)  # whole vectors


def resize_tile(source: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """[h, B, K, w] by the matrices [H, h] and [W, w] to [H, B, K, W]: in this order, two plain products."""
    wide = source.reshape(-1, source.shape[3]) @ across.T
    return (down @ wide.view(len(source), -1)).view(len(down), *source.shape[1:3], len(across))
