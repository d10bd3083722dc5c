"""Factorized attention with its position term. A program takes one block of tokens of one head.

Sums over all tokens are written block by block and finished by torch, so results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

BLOCK_ELEMENTS = 4096  # narrow heads take more tokens at a time, which leaves fewer partial sums


def factorized_attention(qkv: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    # Paths go first in memory, where the batched products before and after have them.
    taps = kernel.flatten(1).T.contiguous()  # [side * side, channels]
    by_path = qkv.movedim(3, 0).contiguous()
    return _Attention.apply(by_path, taps, bias.contiguous(), kernel.shape[-1]).movedim(0, 3)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, taps: Tensor, bias: Tensor, side: int) -> Tensor:
        ctx.side = side
        grid, sizes, blocks = _launch(qkv, side)
        padded = blocks["WIDTH"]
        partial = qkv.new_empty(*grid, padded, padded, dtype=torch.float32)
        partial_sums = qkv.new_empty(*grid, padded, dtype=torch.float32)
        _summarise[grid](qkv, partial, partial_sums, *sizes, **blocks)
        log_sums = partial_sums.logsumexp(0)
        context = (partial * (partial_sums - log_sums).exp()[..., None]).sum(0)
        result = qkv.new_empty(*qkv.shape[:4], *qkv.shape[5:])
        _attend[grid](qkv, taps, bias, context, result, *sizes, **blocks)
        ctx.save_for_backward(qkv, taps, bias, context, log_sums)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        qkv, taps, bias, context, log_sums = ctx.saved_tensors
        grid, sizes, blocks = _launch(qkv, ctx.side)
        grad_qkv, grad_position = qkv.new_empty(qkv.shape), qkv.new_empty(grad.shape)
        partial = context.new_empty(grid[0], *context.shape)
        # The bias's gradient follows those of the taps.
        partial_taps = context.new_empty(grid[0] * qkv.shape[1], len(taps) + 1, len(bias))
        _query_gradient[grid](
            qkv, taps, bias, context, grad.contiguous(), grad_qkv, grad_position, partial, partial_taps,
            *sizes, **blocks,
        )  # fmt: skip
        _key_value_gradient[grid](
            qkv, taps, context, log_sums, partial.sum(0), grad_position, grad_qkv, *sizes, **blocks
        )
        grad_taps = partial_taps.sum(0)
        return grad_qkv, grad_taps[:-1].to(taps.dtype), grad_taps[-1].to(bias.dtype), None


def _launch(qkv: Tensor, side: int) -> tuple[tuple[int, int], tuple[int, ...], dict[str, int]]:
    """The grid, sizes and constants that all four kernels take."""
    paths, batch, height, width, _, heads, d = qkv.shape
    paths, heads, d, side = int(paths), int(heads), int(d), int(side)  # never symbolic
    padded = max(1 << (d - 1).bit_length(), 16)
    tokens = max(BLOCK_ELEMENTS // padded, 16)
    grid = (height * width + tokens - 1) // tokens, batch * paths * heads
    blocks = dict(PATHS=paths, HEADS=heads, D=d, SIDE=side, TOKENS=tokens, WIDTH=padded, num_warps=8)
    return grid, (height, width), blocks


@triton.jit
def _block(tokens, PATHS, HEADS, D, TOKENS, WIDTH):
    """This program's tokens [T, 1] and channels [1, W], which of them exist, and where they lie.

    The places are in [paths, B, tokens, 3, heads, d] for the queries, and in [paths, B, tokens, heads, d].
    """
    group, images = tl.program_id(1).to(tl.int64), tl.num_programs(1) // (PATHS * HEADS)
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    row = ((group // HEADS % PATHS * images + group // (PATHS * HEADS)) * tokens + token) * HEADS * D
    column = group % HEADS * D + channel
    return token, channel, (token < tokens) & (channel < D), 3 * row + column, row + column


@triton.jit
def _square(index, WIDTH):
    """Where the matrix of that index lies in a stack of [W, W] matrices."""
    return (index * WIDTH + tl.arange(0, WIDTH)[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _program():
    return tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _shifted(places, stride, token, live, height, width, tap, SIDE):
    """The values under one tap of the kernel, in float32, with zeros outside the map."""
    dy, dx = tap // SIDE - SIDE // 2, tap % SIDE - SIDE // 2
    y, x = token.to(tl.int32) // width + dy, token.to(tl.int32) % width + dx
    inside = live & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    return tl.load(places + (dy * width + dx) * stride, inside, other=0.0).to(tl.float32)


@triton.jit
def _dot(a, b, like):
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="ieee")


@triton.jit
def _summarise(
    qkv, partial, partial_sums, height, width,
    PATHS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, SIDE: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """softmax(K)^T V within the block, and the log of each key channel's sum."""
    token, _, live, places, _ = _block(height * width, PATHS, HEADS, D, TOKENS, WIDTH)
    k = tl.load(qkv + places + HEADS * D, live, other=0.0).to(tl.float32)
    v = tl.load(qkv + places + 2 * HEADS * D, live, other=0.0)
    k = tl.where(token < height * width, k, float("-inf"))
    best = tl.max(k, 0)
    weights = tl.exp(k - best[None, :])
    total = tl.sum(weights, 0)
    tl.store(partial + _square(_program(), WIDTH), _dot(tl.trans(weights), v, v) / total[:, None])
    tl.store(partial_sums + _program() * WIDTH + tl.arange(0, WIDTH), best + tl.log(total))


@triton.jit
def _attend(
    qkv, taps, bias, context, result, height, width,
    PATHS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, SIDE: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, channel, live, places, outputs = _block(height * width, PATHS, HEADS, D, TOKENS, WIDTH)
    own = tl.program_id(1) % (PATHS * HEADS) * D + channel
    position = tl.zeros((TOKENS, WIDTH), tl.float32) + tl.load(bias + own, channel < D, other=0.0)
    for tap in range(SIDE * SIDE):
        v = _shifted(qkv + places + 2 * HEADS * D, 3 * HEADS * D, token, live, height, width, tap, SIDE)
        position += v * tl.load(taps + tap * PATHS * HEADS * D + own, channel < D, other=0.0)
    q = tl.load(qkv + places, live, other=0.0)
    attended = _dot(q, tl.load(context + _square(tl.program_id(1), WIDTH)), q) * D**-0.5
    tl.store(result + outputs, attended + q * position, live)


@triton.jit
def _query_gradient(
    qkv, taps, bias, context, grad, grad_qkv, grad_position, partial, partial_taps,
    height, width,
    PATHS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, SIDE: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The gradients of Q and of the convolution's output, and this block's part of the other sums."""
    token, channel, live, places, outputs = _block(height * width, PATHS, HEADS, D, TOKENS, WIDTH)
    q, g = tl.load(qkv + places, live, other=0.0), tl.load(grad + outputs, live, other=0.0)
    weighted = q.to(tl.float32) * g.to(tl.float32)
    tl.store(grad_position + outputs, weighted, live)
    tl.store(partial + _square(_program(), WIDTH), _dot(tl.trans(q), g, q) * D**-0.5)

    own, channels = tl.program_id(1) % (PATHS * HEADS) * D + channel, PATHS * HEADS * D
    sums = partial_taps + _program() // (PATHS * HEADS) * (SIDE * SIDE + 1) * channels + own
    tl.store(sums + SIDE * SIDE * channels, tl.sum(weighted, 0)[None, :], channel < D)
    position = tl.zeros((TOKENS, WIDTH), tl.float32) + tl.load(bias + own, channel < D, other=0.0)
    for tap in range(SIDE * SIDE):
        v = _shifted(qkv + places + 2 * HEADS * D, 3 * HEADS * D, token, live, height, width, tap, SIDE)
        position += v * tl.load(taps + tap * channels + own, channel < D, other=0.0)
        tl.store(sums + tap * channels, tl.sum(weighted * v, 0)[None, :], channel < D)
    attended = _dot(g, tl.trans(tl.load(context + _square(tl.program_id(1), WIDTH))), q) * D**-0.5
    tl.store(grad_qkv + places, attended + g * position, live)


@triton.jit
def _key_value_gradient(
    qkv, taps, context, log_sums, grad_context, grad_position, grad_qkv,
    height, width,
    PATHS: tl.constexpr, HEADS: tl.constexpr, D: tl.constexpr, SIDE: tl.constexpr,
    TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    token, channel, live, places, outputs = _block(height * width, PATHS, HEADS, D, TOKENS, WIDTH)
    k = tl.load(qkv + places + HEADS * D, live, other=float("-inf")).to(tl.float32)
    v = tl.load(qkv + places + 2 * HEADS * D, live, other=0.0)
    weights = tl.exp(k - tl.load(log_sums + tl.program_id(1) * WIDTH + channel))
    square = _square(tl.program_id(1), WIDTH)
    g = tl.load(grad_context + square)
    mean = tl.sum(g * tl.load(context + square), 1)[None, :]
    keys = places + HEADS * D
    tl.store(grad_qkv + keys, weights * (_dot(v, tl.trans(g), v) - mean), live)

    own, channels = tl.program_id(1) % (PATHS * HEADS) * D + channel, PATHS * HEADS * D
    total = _dot(weights, g, v)
    for tap in range(SIDE * SIDE):
        mirrored = tl.load(taps + (SIDE * SIDE - 1 - tap) * channels + own, channel < D, other=0.0)
        total += mirrored * _shifted(
            grad_position + outputs, HEADS * D, token, live, height, width, tap, SIDE
        )
    tl.store(grad_qkv + keys + HEADS * D, total, live)
