"""Multi-scale deformable attention (Zhu et al., 2021, equation 3): weighted sums of bilinear samples."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.cpu import weighted_rows as cpu
from densevit.ops.upload import upload

Shapes = Sequence[Sequence[int]]  # each level's (rows, columns)


def deformable_attention(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Each query's weighted sum of samples, as (batch, queries, heads * depth) in `value`'s type.

    Positions and sums are in float32 at least. A map is zero outside its cells.

    Args:
        value: (batch, cells, heads, depth), one level after another.
        locations: (batch, queries, heads, levels, points, 2): x and y, from 0 to 1 between a map's edges.
        weights: (batch, queries, heads, levels, points).
    """
    dtype = torch.promote_types(value.dtype, torch.float32)
    locations, weights = locations.to(dtype), weights.to(dtype)
    if backend.is_plain() or not weights.numel():
        return _by_grid_sample(value.to(dtype), shapes, locations, weights).to(value.dtype)
    allows_atomics = dtype == torch.float32 and not torch.are_deterministic_algorithms_enabled()
    if allows_atomics and backend.uses_kernel(deformable_attention, value, shapes, locations, weights):
        from densevit.ops.triton import deformable_attention as kernel

        return kernel.deformable_attention(value, level_sizes(shapes, value.device), locations, weights)
    return _by_rows(value.to(dtype), shapes, locations, weights).to(value.dtype)


def level_sizes(shapes: Shapes, device: torch.device) -> Tensor:
    """(levels, 2) integers: each level's columns and rows."""
    sizes = [size for rows, columns in shapes for size in (columns, rows)]
    # An upload would fix them, and no graph holds one.
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        zero = torch.zeros((), dtype=torch.int32, device=device)
        return torch.stack([zero + size for size in sizes]).view(-1, 2)
    return upload(sizes, device, torch.int32).view(-1, 2)


def _levels(value: Tensor, shapes: Shapes) -> list[Tensor]:
    """Each level as (batch * heads, rows, columns, depth)."""
    parts = value.transpose(1, 2).flatten(0, 1).split([rows * columns for rows, columns in shapes], dim=1)
    return [
        part.reshape(part.shape[0], *shape, part.shape[2]) for part, shape in zip(parts, shapes, strict=True)
    ]


def _by_grid_sample(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    shares = weights.transpose(1, 2).flatten(0, 1).unbind(2)
    sums = [
        (F.grid_sample(level.permute(0, 3, 1, 2), grid, align_corners=False) * share[:, None]).sum(3)
        for level, grid, share in zip(_levels(value, shapes), grids, shares, strict=True)
    ]
    batch, _, heads, depth = value.shape
    return sum(sums[1:], sums[0]).reshape(batch, heads * depth, weights.shape[1]).transpose(1, 2)


def _by_rows(value: Tensor, shapes: Shapes, locations: Tensor, weights: Tensor) -> Tensor:
    """Sums rows of a table of cells, so that the samples, `depth` numbers each, are never stored.

    Each map gets a border of zeros, and all get the width of the widest. A sample's four cells are then in
    the table wherever it lies, and at the same four distances from the first.
    """
    batch, queries, heads, _, points = weights.shape
    pitch = max(columns for _, columns in shapes) + 2
    bordered = [F.pad(level, (0, 0, 1, pitch - 1 - level.shape[2], 1, 1)) for level in _levels(value, shapes)]
    table = torch.cat(bordered, dim=1)

    # From here on a row holds one head's samples for one query, and rows of one head are neighbours.
    columns, rows = level_sizes(shapes, value.device)[:, None].expand(-1, points, -1).flatten(0, 1).unbind(1)
    x, y = locations.permute(5, 0, 2, 1, 3, 4).reshape(2, batch * heads, queries, -1).contiguous()
    left, across, inside_x = _between_cells(x, columns)
    top, down, inside_y = _between_cells(y, rows)
    weights = weights.transpose(1, 2).reshape(x.shape) * (inside_x & inside_y)
    heights = (rows[::points] + 2)[:, None].expand(-1, points)
    level_tops = (heights.cumsum(0, dtype=torch.int32) - heights).flatten()
    map_tops = torch.arange(batch * heads, dtype=torch.int32, device=x.device) * table.shape[1]
    first = ((top + level_tops + map_tops[:, None, None]) * pitch + left).flatten(0, 1)

    lower = weights * down
    upper = weights - lower
    upper_right, lower_right = upper * across, lower * across
    shares = [
        share.flatten(0, 1) for share in (upper - upper_right, upper_right, lower - lower_right, lower_right)
    ]
    sums = _weighted_rows(table.flatten(0, 2), first, (0, 1, pitch, pitch + 1), shares)
    return sums.view(batch, heads, queries, -1).transpose(1, 2).flatten(2)


def _between_cells(location: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis of a bordered map: the cell before each sample, the way on from it, and if it counts."""
    cells = cells.to(location.dtype)
    position = location * cells - 0.5
    before = position.detach().floor()
    kept = before.nan_to_num(0).clamp_(min=-1).clamp_(max=cells - 1)
    return kept.int() + 1, position - before, kept == before


def _weighted_rows(table: Tensor, first: Tensor, shifts: Sequence[int], shares: Sequence[Tensor]) -> Tensor:
    """For each row of `first`, the sum over shifts and columns of share * table[first + shift]."""
    if backend.is_eager_cpu(table) and torch.is_grad_enabled():
        return cpu.WeightedRows.apply(_weighted_rows, table, first, shifts, *shares)
    sums = [
        F.embedding_bag(first, table[shift:], per_sample_weights=share, mode="sum")
        for shift, share in zip(shifts, shares, strict=True)
    ]
    return sum(sums[1:], sums[0])
