"""Shifted-window attention straight from and to the map: padding, rolling and windows are only addresses.

A program takes one head of a window, with all its keys in one tile. In the backward pass it takes a run of
windows, so that the bias gradient adds up in registers and in a fixed order.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops import window_layout as layout

MASKED = tl.constexpr(layout.MASKED)
RUN = tl.constexpr(8)


@triton.jit
def _locate(index, slot, batch, height, width, WINDOW: tl.constexpr, shift):
    """For slots of window `index`: the token's row, whether there is a token, and its side of the roll."""
    rows, columns = tl.cdiv(height, WINDOW), tl.cdiv(width, WINDOW)
    image = index // (rows * columns)
    y = index // columns % rows * WINDOW + slot // WINDOW + shift
    x = index % columns * WINDOW + slot % WINDOW + shift
    from_top, from_left = y >= rows * WINDOW, x >= columns * WINDOW
    y = tl.where(from_top, y - rows * WINDOW, y)
    x = tl.where(from_left, x - columns * WINDOW, x)
    real = (slot < WINDOW * WINDOW) & (y < height) & (x < width) & (image < batch)
    return (image.to(tl.int64) * height + y) * width + x, real, 2 * from_top.to(tl.int32) + from_left


@triton.jit
def _load(qkv_ptr, padding_ptr, row, real, start, row_size, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """The tokens' columns from `start`, with the padding token where there is no other."""
    column = tl.arange(0, PADDED)[None, :]
    tokens = tl.load(qkv_ptr + row[:, None] * row_size + start + column, real[:, None] & (column < SIZE), 0.0)
    return tl.where(real[:, None], tokens, tl.load(padding_ptr + start + column, column < SIZE, 0.0))


@triton.jit
def _store(pointer, row, real, start, row_size, value, SIZE: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    tl.store(pointer + row[:, None] * row_size + start + column, value, real[:, None] & (column < SIZE))


@triton.jit
def _pairs(query, key, AREA: tl.constexpr):
    """Offsets into one head's bias, and which of them exist."""
    return query[:, None] * AREA + key[None, :], (query[:, None] < AREA) & (key[None, :] < AREA)


@triton.jit
def _weights(q, k, bias_ptr, query, key, query_side, key_side, AREA: tl.constexpr, SIZE: tl.constexpr):
    pair, exists = _pairs(query, key, AREA)
    logits = tl.dot(q, tl.trans(k), input_precision="ieee") * SIZE**-0.5
    logits += tl.load(bias_ptr + pair, exists, 0.0).to(tl.float32)
    logits += tl.where(query_side[:, None] != key_side[None, :], MASKED, 0.0)
    logits = tl.where(key[None, :] < AREA, logits, -float("inf"))
    weights = tl.exp(logits - tl.max(logits, 1)[:, None])
    return weights / tl.sum(weights, 1)[:, None]


@triton.jit
def _forward(
    qkv_ptr, padding_ptr, bias_ptr, out_ptr, batch, height, width, shift,
    HEADS: tl.constexpr, WINDOW: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    AREA: tl.constexpr = WINDOW * WINDOW
    C: tl.constexpr = HEADS * SIZE
    index, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, key = head * SIZE, tl.arange(0, KEYS)
    bias_ptr += head * AREA * AREA
    key_row, key_real, key_side = _locate(index, key, batch, height, width, WINDOW, shift)
    k = _load(qkv_ptr, padding_ptr, key_row, key_real, C + start, 3 * C, SIZE, PADDED)
    v = _load(qkv_ptr, padding_ptr, key_row, key_real, 2 * C + start, 3 * C, SIZE, PADDED)
    for first in range(0, AREA, QUERIES):
        query = first + tl.arange(0, QUERIES)
        row, real, side = _locate(index, query, batch, height, width, WINDOW, shift)
        q = _load(qkv_ptr, padding_ptr, row, real, start, 3 * C, SIZE, PADDED)
        weights = _weights(q, k, bias_ptr, query, key, side, key_side, AREA, SIZE)
        out = tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        _store(out_ptr, row, real, start, C, out, SIZE, PADDED)


@triton.jit
def _backward(
    qkv_ptr, padding_ptr, bias_ptr, grad_ptr, dqkv_ptr, dpadding_ptr, dbias_ptr, batch, height, width, shift,
    HEADS: tl.constexpr, WINDOW: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """`dpadding` and `dbias` hold a partial sum for each run, and what is added to starts at 0."""
    AREA: tl.constexpr = WINDOW * WINDOW
    C: tl.constexpr = HEADS * SIZE
    run, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    start, key, column = head * SIZE, tl.arange(0, KEYS), tl.arange(0, PADDED)
    bias_ptr += head * AREA * AREA
    dbias_ptr += tl.program_id(0).to(tl.int64) * AREA * AREA
    dbias = tl.zeros([QUERIES, KEYS], tl.float32)
    dk_padding, dv_padding = tl.zeros([PADDED], tl.float32), tl.zeros([PADDED], tl.float32)
    for step in range(RUN):
        # A window past the last has no real token, so its gradient is zero.
        index = run * RUN + step
        key_row, key_real, key_side = _locate(index, key, batch, height, width, WINDOW, shift)
        k = _load(qkv_ptr, padding_ptr, key_row, key_real, C + start, 3 * C, SIZE, PADDED)
        v = _load(qkv_ptr, padding_ptr, key_row, key_real, 2 * C + start, 3 * C, SIZE, PADDED)
        dk, dv = tl.zeros([KEYS, PADDED], tl.float32), tl.zeros([KEYS, PADDED], tl.float32)
        for first in range(0, AREA, QUERIES):
            query = first + tl.arange(0, QUERIES)
            row, real, side = _locate(index, query, batch, height, width, WINDOW, shift)
            q = _load(qkv_ptr, padding_ptr, row, real, start, 3 * C, SIZE, PADDED)
            inside = real[:, None] & (column[None, :] < SIZE)
            grad = tl.load(grad_ptr + row[:, None] * C + start + column[None, :], inside, 0.0)
            weights = _weights(q, k, bias_ptr, query, key, side, key_side, AREA, SIZE)
            dweights = tl.dot(grad, tl.trans(v), input_precision="ieee")
            dlogits = weights * (dweights - tl.sum(weights * dweights, 1)[:, None])
            if QUERIES == KEYS:
                dbias += dlogits
            else:  # a large window's bias does not fit in registers
                pair, exists = _pairs(query, key, AREA)
                tl.atomic_add(dbias_ptr + pair, dlogits, exists, sem="relaxed")
            dproducts = (dlogits * SIZE**-0.5).to(q.dtype)
            dq = tl.dot(dproducts, k, input_precision="ieee")
            _store(dqkv_ptr, row, real, start, 3 * C, dq, SIZE, PADDED)
            dk += tl.dot(tl.trans(dproducts), q, input_precision="ieee")
            dv += tl.dot(tl.trans(weights.to(q.dtype)), grad, input_precision="ieee")
        _store(dqkv_ptr, key_row, key_real, C + start, 3 * C, dk, SIZE, PADDED)
        _store(dqkv_ptr, key_row, key_real, 2 * C + start, 3 * C, dv, SIZE, PADDED)
        dk_padding += tl.sum(tl.where(key_real[:, None], 0.0, dk), 0)
        dv_padding += tl.sum(tl.where(key_real[:, None], 0.0, dv), 0)
    if QUERIES == KEYS:
        pairs, all_exist = _pairs(key, key, AREA)
        tl.store(dbias_ptr + pairs, dbias, all_exist)
    dpadding_ptr += run.to(tl.int64) * 3 * C + start
    tl.store(dpadding_ptr + C + column, dk_padding, column < SIZE)
    tl.store(dpadding_ptr + 2 * C + column, dv_padding, column < SIZE)


def window_attention(qkv: Tensor, padding: Tensor, bias: Tensor, window: int, shift: int) -> Tensor:
    return _Attend.apply(qkv.contiguous(), padding.contiguous(), bias.contiguous(), window, shift)


def _plan(qkv: Tensor, bias: Tensor, window: int) -> tuple[int, dict[str, int]]:
    """The number of windows, and the kernels' constants."""
    batch, height, width, channels = qkv.shape
    heads = int(bias.shape[0])
    size = int(channels) // (3 * heads)
    keys, padded = (max(1 << (length - 1).bit_length(), 16) for length in (window * window, size))
    constants = dict(HEADS=heads, WINDOW=window, SIZE=size, PADDED=padded, KEYS=keys)
    windows = batch * ((height + window - 1) // window) * ((width + window - 1) // window)
    small = keys <= 64
    return windows, dict(constants, QUERIES=keys if small else 16, num_warps=4 if small else 8, num_stages=1)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, padding: Tensor, bias: Tensor, window: int, shift: int) -> Tensor:
        ctx.window, ctx.shift = window, shift
        ctx.save_for_backward(qkv, padding, bias)
        windows, constants = _plan(qkv, bias, window)
        out = qkv.new_empty(*qkv.shape[:3], qkv.shape[3] // 3)
        _forward[(windows * bias.shape[0],)](qkv, padding, bias, out, *qkv.shape[:3], shift, **constants)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv, padding, bias = ctx.saved_tensors
        windows, constants = _plan(qkv, bias, ctx.window)
        runs = (windows + RUN.value - 1) // RUN.value
        dqkv = torch.empty_like(qkv)
        dpadding = qkv.new_zeros(runs, *padding.shape, dtype=torch.float32)
        allocate = qkv.new_empty if constants["QUERIES"] == constants["KEYS"] else qkv.new_zeros
        dbias = allocate(runs, *bias.shape, dtype=torch.float32)
        _backward[(runs * bias.shape[0],)](
            qkv,
            padding,
            bias,
            grad.contiguous(),
            dqkv,
            dpadding,
            dbias,
            *qkv.shape[:3],
            ctx.shift,
            **constants,
        )
        return dqkv, dpadding.sum(0), dbias.sum(0), None, None
