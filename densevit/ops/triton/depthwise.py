"""Depthwise convolutions of channels-last maps, and their gradients.

A program keeps several rows of results in registers, so that each value it loads serves a column of taps.
"""

# Triton has no annotation for a tuple that grows.
# mypy: disable-error-code="assignment, var-annotated"

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = dict(ROWS=8, COLUMNS=16, CHANNELS=32, num_warps=4)


class Maps(NamedTuple):
    """The `part`th of the equal parts of the channels of `tensor` [paths, B, H, W, channels]."""

    tensor: Tensor
    part: int = 0


def taps_of(kernel: Tensor, bias: Tensor, paths: int = 1) -> Tensor:
    """[paths, side + 1, side, C] from a convolution's parameters. The bias is first in the last row."""
    side = kernel.shape[-1]
    last = torch.nn.functional.pad(bias[:, None, None], (0, side - 1))
    return torch.cat([kernel[:, 0], last], 1).unflatten(0, (paths, -1)).movedim(1, -1).contiguous()


def convolve(x: Maps, taps: Tensor, out: Maps, then: str = "", grad: Tensor | None = None) -> None:
    """Writes `out`. `then` is "gelu", or "slope" for `grad` times the derivative of GELU."""
    _convolve[_grid(x, taps)](
        x.tensor, taps, out.tensor, taps if grad is None else grad, *x.tensor.shape[1:4],
        *_place(x, taps), *_place(out, taps), *map(int, taps.shape[2:]), THEN=then, **TILE,
    )  # fmt: skip


def input_gradient(grad: Maps, taps: Tensor, out: Maps) -> None:
    convolve(grad, torch.cat([taps[:, :-1].flip(1, 2), torch.zeros_like(taps[:, -1:])], 1), out)


def taps_gradient(x: Maps, taps: Tensor, grad: Tensor) -> Tensor:
    """Strips of columns are summed by torch, so that the result is deterministic."""
    paths, batch, height, width = x.tensor.shape[:4]
    strips = batch * triton.cdiv(width, TILE["COLUMNS"])
    partial = taps.new_empty(paths, strips, *taps.shape[1:], dtype=torch.float32)
    _correlate[(paths * strips * taps.shape[2] * triton.cdiv(taps.shape[3], TILE["CHANNELS"]),)](
        x.tensor, grad, partial, height, width, *_place(x, taps), *map(int, taps.shape[2:]), **TILE
    )
    return partial.sum(1).to(taps.dtype)


def _place(maps: Maps, taps: Tensor) -> tuple[int, int]:
    return int(maps.tensor.shape[4:].numel()), maps.part * int(taps.shape[3])


def _grid(x: Maps, taps: Tensor) -> tuple[int]:
    paths, batch, height, width = x.tensor.shape[:4]
    tiles = triton.cdiv(height, TILE["ROWS"]) * triton.cdiv(width, TILE["COLUMNS"])
    return (paths * batch * tiles * triton.cdiv(taps.shape[3], TILE["CHANNELS"]),)


@triton.jit
def _tile(number, width, C, COLUMNS, CHANNELS):
    """A tile's columns [X, 1] and channels [1, C], and what is left of its number."""
    blocks, strips = (C + CHANNELS - 1) // CHANNELS, tl.cdiv(width, COLUMNS)
    channel = number % blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    column = number // blocks % strips * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    return column, channel, number // blocks // strips


@triton.jit
def _rows(x, image, top, column, channel, height, width, STRIDE, C, COUNT: tl.constexpr):
    """A tuple of rows in float32, with zeros outside the map."""
    live = (column >= 0) & (column < width) & (channel < C)
    start = x + (image.to(tl.int64) * height + top) * width * STRIDE + (column * STRIDE + channel)
    rows = ()
    for row in tl.static_range(COUNT):
        inside = live & ((top + row >= 0) & (top + row < height))
        rows += (tl.load(start + row * width * STRIDE, inside, other=0.0).to(tl.float32),)
    return rows


@triton.jit
def _convolve(
    x, taps, out, grad, batch, height, width,
    STRIDE: tl.constexpr, START: tl.constexpr, OUT_STRIDE: tl.constexpr, OUT_START: tl.constexpr,
    SIDE: tl.constexpr, C: tl.constexpr, THEN: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    column, channel, rest = _tile(tl.program_id(0), width, C, COLUMNS, CHANNELS)
    image, top = rest // tl.cdiv(height, ROWS), rest % tl.cdiv(height, ROWS) * ROWS
    taps += image // batch * (SIDE + 1) * SIDE * C + channel
    bias = tl.zeros((COLUMNS, CHANNELS), tl.float32) + tl.load(taps + SIDE * SIDE * C, channel < C)
    totals = ()
    for _ in tl.static_range(ROWS):
        totals += (bias,)
    for dx in range(SIDE):
        y, across = top - SIDE // 2, column + dx - SIDE // 2
        rows = _rows(x + START, image, y, across, channel, height, width, STRIDE, C, ROWS + SIDE - 1)
        for dy in tl.static_range(SIDE):
            weight = tl.load(taps + (dy * SIDE + dx) * C, channel < C).to(tl.float32)
            updated = ()
            for row in tl.static_range(ROWS):
                updated += (totals[row] + weight * rows[row + dy],)
            totals = updated
    if THEN == "slope":
        grads = _rows(grad, image, top, column, channel, height, width, C, C, ROWS)
    out += (
        OUT_START + (image.to(tl.int64) * height + top) * width * OUT_STRIDE + (column * OUT_STRIDE + channel)
    )
    for row in tl.static_range(ROWS):
        z = totals[row]
        if THEN == "gelu":
            z *= _normal_cdf(z)
        if THEN == "slope":
            z = grads[row] * (_normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327)
        tl.store(out + row * width * OUT_STRIDE, z, (column < width) & (channel < C) & (top + row < height))


@triton.jit
def _normal_cdf(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _correlate(
    x, grad, partial, height, width,
    STRIDE: tl.constexpr, START: tl.constexpr, SIDE: tl.constexpr, C: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One strip's share of the gradient of one column of taps."""
    dx, number = tl.program_id(0) % SIDE, tl.program_id(0) // SIDE
    column, channel, image = _tile(number, width, C, COLUMNS, CHANNELS)
    sums = ()
    for _ in tl.static_range(SIDE + 1):
        sums += (tl.zeros((COLUMNS, CHANNELS), tl.float32),)
    for top in range(0, height, ROWS):
        y, across = top - SIDE // 2, column + dx - SIDE // 2
        rows = _rows(x + START, image, y, across, channel, height, width, STRIDE, C, ROWS + SIDE - 1)
        grads = _rows(grad, image, top, column, channel, height, width, C, C, ROWS)
        for row in tl.static_range(ROWS):
            updated = ()
            for dy in tl.static_range(SIDE):
                updated += (sums[dy] + grads[row] * rows[row + dy],)
            sums = updated + (sums[SIDE] + grads[row],)  # noqa: RUF005
    strip = (number // ((C + CHANNELS - 1) // CHANNELS)).to(tl.int64)
    partial += (strip * (SIDE + 1) * SIDE + dx) * C + channel
    for dy in tl.static_range(SIDE + 1):
        tl.store(partial + dy * SIDE * C, tl.sum(sums[dy], 0)[None, :], channel < C)
