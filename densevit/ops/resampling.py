"""Bilinear resizing as one matrix per axis.

In this form resizes, shifts, crops and flips compose into a single matrix, any part of the result can be
computed alone, and the gradient is a product with the transpose.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def neighbours(
    source: int, target: int, align_corners: bool, dtype: torch.dtype, device: torch.device | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """For each resized position: the source positions before and after it, and the latter's weight."""
    index = torch.arange(target, dtype=dtype, device=device)
    if align_corners:
        position = index * ((source - 1) / max(target - 1, 1))
    else:
        position = ((index + 0.5) * (source / target) - 0.5).clamp(min=0)
    before = position.long().clamp(max=source - 1)
    return before, (before + 1).clamp(max=source - 1), position - before


def resize_rows(matrix: Tensor, target: int, align_corners: bool) -> Tensor:
    """Follows the map `matrix` [N, source] by a resize from N to `target`."""
    before, after, weight = neighbours(matrix.shape[0], target, align_corners, matrix.dtype, matrix.device)
    return torch.lerp(matrix[before], matrix[after], weight[:, None])


def resize_matrix(
    source: int, target: int, align_corners: bool, device: torch.device | None = None
) -> Tensor:
    """[target, source] in float64: what F.interpolate does along one axis."""
    return resize_rows(torch.eye(source, dtype=torch.float64, device=device), target, align_corners)


class Band(NamedTuple):
    """Some rows of a matrix, and the only columns in which they are not zero."""

    rows: slice
    columns: slice | Tensor
    matrix: Tensor


def bands(matrix: Tensor, height: int, dtype: torch.dtype, device: torch.device) -> list[Band]:
    """Cuts a host matrix into bands of `height` rows, so that work grows with the rows alone."""
    result = []
    with torch.inference_mode(False):  # bands are cached, and may serve training later
        for start in range(0, len(matrix), height):
            rows = slice(start, min(start + height, len(matrix)))
            used = matrix[rows].any(0).nonzero().flatten()
            first, last = (int(used[0]), int(used[-1])) if len(used) else (0, 0)
            close = last - first < 2 * len(used) or not len(used)
            columns = slice(first, last + 1) if close else used
            part = matrix[rows][:, columns].to(device, dtype, copy=True, non_blocking=True)
            result.append(Band(rows, columns if close else used.to(device, non_blocking=True), part))
    return result
