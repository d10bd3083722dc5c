"""Deformable attention. A program takes one head of a few neighbouring queries, which read the same cells.

The backward pass adds to the values' gradient atomically in float32, so its rounding varies between runs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

TILE = 1024  # queries * points * depth, which gives each of 128 threads 16 bytes of a half-precision cell


def deformable_attention(value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
    """As the public operation, with each level's columns and rows in `sizes`."""
    return _Attention.apply(value.contiguous(), sizes, locations.contiguous(), weights.contiguous())


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(value, sizes, locations, weights)
        output = value.new_empty(*weights.shape[:2], value.shape[2] * value.shape[3])
        _launch(value, sizes, locations, weights, output, None, None, None)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        value, sizes, locations, weights = ctx.saved_tensors
        by_value = torch.zeros_like(value, dtype=torch.float32)
        by_location, by_weight = torch.empty_like(locations), torch.empty_like(weights)
        _launch(value, sizes, locations, weights, grad.contiguous(), by_value, by_location, by_weight)
        return by_value.to(value.dtype), None, by_location, by_weight


def _launch(
    value: Tensor, sizes: Tensor, locations: Tensor, weights: Tensor, *results: Tensor | None
) -> None:
    batch, queries = weights.shape[:2]
    heads, levels, points, depth = (int(size) for size in (*weights.shape[2:], value.shape[3]))
    point_block, depth_block = triton.next_power_of_2(points), triton.next_power_of_2(depth)
    block = max(TILE // (point_block * depth_block), 1)
    _visit[((queries + block - 1) // block, heads, batch)](
        value, sizes, locations, weights, *results, value.shape[1], queries,
        HEADS=heads, LEVELS=levels, POINTS=points, DEPTH=depth, BACKWARD=results[-1] is not None,
        QUERY_BLOCK=block, POINT_BLOCK=point_block, DEPTH_BLOCK=depth_block,
    )  # fmt: skip


@triton.jit(do_not_specialize=["cells", "queries"])
def _visit(
    value, sizes, locations, weights, output, by_value, by_location, by_weight, cells, queries,
    HEADS: tl.constexpr, LEVELS: tl.constexpr, POINTS: tl.constexpr, DEPTH: tl.constexpr,
    BACKWARD: tl.constexpr, QUERY_BLOCK: tl.constexpr, POINT_BLOCK: tl.constexpr, DEPTH_BLOCK: tl.constexpr,
):  # fmt: skip
    """Writes `output`. The backward pass reads its gradient there, and writes the three others."""
    query = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)[:, None, None]
    point, channel = tl.arange(0, POINT_BLOCK)[None, :, None], tl.arange(0, DEPTH_BLOCK)[None, None, :]
    head, image = tl.program_id(1), tl.program_id(2).to(tl.int64)
    row, origin = (image * queries + query) * HEADS + head, (image * cells * HEADS + head) * DEPTH
    live, in_output = (query < queries) & (point < POINTS), (query < queries) & (channel < DEPTH)
    if BACKWARD:
        given = tl.load(output + row * DEPTH + channel, in_output, other=0.0).to(tl.float32)
    total = tl.zeros((QUERY_BLOCK, POINT_BLOCK, DEPTH_BLOCK), tl.float32)
    start = 0
    for level in range(LEVELS):
        columns, rows = tl.load(sizes + 2 * level), tl.load(sizes + 2 * level + 1)
        sample = (row * LEVELS + level) * POINTS + point
        weight = tl.load(weights + sample, live, other=0.0)
        left, across = _between_cells(locations + 2 * sample, live, columns)
        top, down = _between_cells(locations + 2 * sample + 1, live, rows)
        sampled = tl.zeros((QUERY_BLOCK, POINT_BLOCK, 1), tl.float32)
        slope_x, slope_y = sampled, sampled
        for corner in tl.static_range(4):
            x, y = left + corner % 2, top + corner // 2
            inside = live & (x >= 0) & (x < columns) & (y >= 0) & (y < rows) & (channel < DEPTH)
            cell = origin + (start + y * columns + x).to(tl.int64) * (HEADS * DEPTH) + channel
            share_x = across if corner % 2 else 1 - across
            share_y = down if corner // 2 else 1 - down
            if BACKWARD:
                tl.atomic_add(by_value + cell, weight * share_x * share_y * given, inside, sem="relaxed")
            read = tl.load(value + cell, inside, other=0.0).to(tl.float32)
            if BACKWARD:
                dot = tl.sum(given * read, 2, keep_dims=True)
                sampled += share_x * share_y * dot
                slope_x += (corner % 2 * 2 - 1) * share_y * dot
                slope_y += (corner // 2 * 2 - 1) * share_x * dot
            else:
                total += weight * share_x * share_y * read
        if BACKWARD:
            tl.store(by_weight + sample, sampled, live)
            tl.store(by_location + 2 * sample, slope_x * weight * columns, live)
            tl.store(by_location + 2 * sample + 1, slope_y * weight * rows, live)
        start += rows * columns
    if not BACKWARD:
        tl.store(output + row * DEPTH + channel, tl.sum(total, 1, keep_dims=True), in_output)


@triton.jit
def _between_cells(location, live, cells):
    """Along one axis: the cell before each sample, held just outside the map, and the way on from it."""
    position = tl.load(location, live, other=0.0) * cells - 0.5
    before = tl.floor(position)
    return tl.where((before >= -1) & (before < cells), before, -2.0).to(tl.int32), position - before
