"""Factorized attention with its position term. A program takes one block of tokens of one head.

Sums over all tokens are written block by block and finished by torch, so results are deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.depthwise import Maps, convolve, input_gradient, taps_gradient, taps_of

QUERIES, VALUES = 0, 2
WARPS = 8
BLOCK_ELEMENTS = 4096  # narrow heads take more tokens at a time, which leaves fewer partial sums


def factorized_attention(qkv: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    # Paths go first in memory, where the batched products before and after have them.
    by_path = qkv.movedim(3, 0).contiguous()
    return _Attention.apply(by_path, taps_of(kernel, bias, len(by_path))).movedim(0, 3)


class _Attention(torch.autograd.Function):
    """Each convolution is written where the kernel that reads it will put its own result."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, taps: Tensor) -> Tensor:
        grid, tokens, blocks = _launch(qkv)
        padded = blocks["WIDTH"]
        partial = qkv.new_empty(*grid, padded, padded, dtype=torch.float32)
        partial_sums = qkv.new_empty(*grid, padded, dtype=torch.float32)
        _summarise[grid](qkv, partial, partial_sums, tokens, **blocks)
        log_sums = partial_sums.logsumexp(0)
        context = (partial * (partial_sums - log_sums).exp()[..., None]).sum(0)
        result = qkv.new_empty(*qkv.shape[:4], *qkv.shape[5:])
        convolve(Maps(qkv, VALUES), taps, Maps(result))
        _attend[grid](qkv, context, result, tokens, **blocks)
        ctx.save_for_backward(qkv, taps, context, log_sums)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        qkv, taps, context, log_sums = ctx.saved_tensors
        grid, tokens, blocks = _launch(qkv)
        grad_qkv, grad_position = qkv.new_empty(qkv.shape), qkv.new_empty(grad.shape)
        partial = context.new_empty(grid[0], *context.shape)
        convolve(Maps(qkv, VALUES), taps, Maps(grad_qkv, QUERIES))
        _query_gradient[grid](
            qkv, context, grad.contiguous(), grad_qkv, grad_position, partial, tokens, **blocks
        )
        input_gradient(Maps(grad_position), taps, Maps(grad_qkv, VALUES))
        _key_value_gradient[grid](qkv, context, log_sums, partial.sum(0), grad_qkv, tokens, **blocks)
        return grad_qkv, taps_gradient(Maps(qkv, VALUES), taps, grad_position)


def _launch(qkv: Tensor) -> tuple[tuple[int, int], int, dict[str, int]]:
    """The grid, number of tokens and constants that all four kernels take."""
    paths, batch, height, width, _, heads, d = qkv.shape
    heads, d = int(heads), int(d)  # never symbolic
    padded = max(1 << (d - 1).bit_length(), 16)
    tokens = max(BLOCK_ELEMENTS // padded, 16)
    grid = (height * width + tokens - 1) // tokens, paths * batch * heads
    return grid, height * width, dict(HEADS=heads, D=d, TOKENS=tokens, WIDTH=padded, num_warps=WARPS)


@triton.jit
def _block(tokens, HEADS, D, TOKENS, WIDTH):
    """This program's tokens [T, 1] and channels [1, W], which of them exist, and where they lie.

    The places are in [maps, tokens, 3, heads, d] for the queries, and in [maps, tokens, heads, d].
    """
    first, token = tl.program_id(0) * TOKENS, tl.arange(0, TOKENS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    start = (tl.program_id(1).to(tl.int64) // HEADS * tokens + first) * HEADS * D
    row, column = token * HEADS * D, tl.program_id(1) % HEADS * D + channel
    live = (first + token < tokens) & (channel < D)
    return first + token, channel, live, 3 * start + (3 * row + column), start + (row + column)


@triton.jit
def _square(index, WIDTH):
    """Where the matrix of that index lies in a stack of [W, W] matrices."""
    return (index * WIDTH + tl.arange(0, WIDTH)[:, None]) * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _program():
    return tl.program_id(0).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)


@triton.jit
def _dot(a, b, like):
    return tl.dot(a.to(like.dtype), b.to(like.dtype), input_precision="ieee")


@triton.jit
def _summarise(
    qkv, partial, partial_sums, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """softmax(K)^T V within the block, and the log of each key channel's sum."""
    token, _, live, places, _ = _block(tokens, HEADS, D, TOKENS, WIDTH)
    k = tl.load(qkv + places + HEADS * D, live, other=0.0).to(tl.float32)
    v = tl.load(qkv + places + 2 * HEADS * D, live, other=0.0)
    k = tl.where(token < tokens, k, float("-inf"))
    best = tl.max(k, 0)
    weights = tl.exp(k - best[None, :])
    total = tl.sum(weights, 0)
    tl.store(partial + _square(_program(), WIDTH), _dot(tl.trans(weights), v, v) / total[:, None])
    tl.store(partial_sums + _program() * WIDTH + tl.arange(0, WIDTH), best + tl.log(total))


@triton.jit
def _attend(
    qkv, context, result, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    _, _, live, places, outputs = _block(tokens, HEADS, D, TOKENS, WIDTH)
    position = tl.load(result + outputs, live).to(tl.float32)
    q = tl.load(qkv + places, live, other=0.0)
    attended = _dot(q, tl.load(context + _square(tl.program_id(1), WIDTH)), q) * D**-0.5
    tl.store(result + outputs, attended + q * position, live)


@triton.jit
def _query_gradient(
    qkv, context, grad, grad_qkv, grad_position, partial, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The gradients of Q and of the convolution's output, and this block's part of the context's."""
    _, _, live, places, outputs = _block(tokens, HEADS, D, TOKENS, WIDTH)
    q, g = tl.load(qkv + places, live, other=0.0), tl.load(grad + outputs, live, other=0.0)
    position = tl.load(grad_qkv + places, live).to(tl.float32)
    tl.store(grad_position + outputs, q.to(tl.float32) * g.to(tl.float32), live)
    tl.store(partial + _square(_program(), WIDTH), _dot(tl.trans(q), g, q) * D**-0.5)
    attended = _dot(g, tl.trans(tl.load(context + _square(tl.program_id(1), WIDTH))), q) * D**-0.5
    tl.store(grad_qkv + places, attended + g * position, live)


@triton.jit
def _key_value_gradient(
    qkv, context, log_sums, grad_context, grad_qkv, tokens,
    HEADS: tl.constexpr, D: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    _, channel, live, places, _ = _block(tokens, HEADS, D, TOKENS, WIDTH)
    k = tl.load(qkv + places + HEADS * D, live, other=float("-inf")).to(tl.float32)
    v = tl.load(qkv + places + 2 * HEADS * D, live, other=0.0)
    weights = tl.exp(k - tl.load(log_sums + tl.program_id(1) * WIDTH + channel))
    square = _square(tl.program_id(1), WIDTH)
    g = tl.load(grad_context + square)
    mean = tl.sum(g * tl.load(context + square), 1)[None, :]
    keys, values = grad_qkv + places + HEADS * D, grad_qkv + places + 2 * HEADS * D
    through_position = tl.load(values, live).to(tl.float32)
    tl.store(keys, weights * (_dot(v, tl.trans(g), v) - mean), live)
    tl.store(values, through_position + _dot(weights, g, v), live)
