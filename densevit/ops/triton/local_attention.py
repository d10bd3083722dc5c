"""Local attention that keeps no window in memory.

A row is one head of one pixel, so a block of rows is contiguous, and so are its neighbours at any offset.
Each kernel walks over the window's offsets; nearby blocks read the same rows, which the cache then serves.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _inside(row, rows, height, width, heads, dy, dx):
    """Whether the pixel at (dy, dx) from each row's own lies in the image."""
    pixel = row // heads
    y = pixel // width % height + dy
    x = pixel % width + dx
    return (row < rows) & (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def _load(pointer, row, valid, SIZE: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    mask = valid[:, None] & (column < SIZE)
    return tl.load(pointer + row.to(tl.int64)[:, None] * SIZE + column, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointer, row, valid, value, SIZE: tl.constexpr, PADDED: tl.constexpr):
    column = tl.arange(0, PADDED)[None, :]
    tl.store(pointer + row.to(tl.int64)[:, None] * SIZE + column, value, valid[:, None] & (column < SIZE))


@triton.jit
def _forward(
    q_ptr, k_ptr, v_ptr, relative_ptr, out_ptr, lse_ptr, rows, height, width, heads,
    WINDOW: tl.constexpr, RELATIVE: tl.constexpr, MASKED: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = row < rows
    q = _load(q_ptr, row, valid, SIZE, PADDED)
    top = tl.full([BLOCK], -1e30, tl.float32)  # finite, as the first offsets may all be masked
    total = tl.zeros([BLOCK], tl.float32)
    out = tl.zeros([BLOCK, PADDED], tl.float32)
    for offset in range(WINDOW * WINDOW):
        dy, dx = offset // WINDOW - WINDOW // 2, offset % WINDOW - WINDOW // 2
        inside = _inside(row, rows, height, width, heads, dy, dx)
        other = row + (dy * width + dx) * heads
        key = _load(k_ptr, other, inside, SIZE, PADDED)
        if RELATIVE:
            key += _load(relative_ptr, row % heads * WINDOW * WINDOW + offset, valid, SIZE, PADDED)
        logit = tl.sum(q * key, 1)
        if MASKED:
            logit = tl.where(inside | ~valid, logit, -float("inf"))
        new_top = tl.maximum(top, logit)
        decay, weight = tl.exp(top - new_top), tl.exp(logit - new_top)
        out = out * decay[:, None] + weight[:, None] * _load(v_ptr, other, inside, SIZE, PADDED)
        total = total * decay + weight
        top = new_top
    _store(out_ptr, row, valid, out / total[:, None], SIZE, PADDED)
    tl.store(lse_ptr + row, top + tl.log(total), valid)


@triton.jit
def _backward(
    q_ptr, k_ptr, v_ptr, relative_ptr, grad_ptr, lse_ptr, mean_ptr, dq_ptr, dk_ptr, dv_ptr, dlogit_ptr,
    rows, height, width, heads,
    WINDOW: tl.constexpr, RELATIVE: tl.constexpr, MASKED: tl.constexpr,
    SIZE: tl.constexpr, PADDED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Each row gathers its gradients as a query and as a key, so nothing is added atomically."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    valid = row < rows
    q, grad = _load(q_ptr, row, valid, SIZE, PADDED), _load(grad_ptr, row, valid, SIZE, PADDED)
    k, v = _load(k_ptr, row, valid, SIZE, PADDED), _load(v_ptr, row, valid, SIZE, PADDED)
    lse, mean = tl.load(lse_ptr + row, valid, other=0.0), tl.load(mean_ptr + row, valid, other=0.0)
    dq = tl.zeros([BLOCK, PADDED], tl.float32)
    dk = tl.zeros([BLOCK, PADDED], tl.float32)
    dv = tl.zeros([BLOCK, PADDED], tl.float32)
    for offset in range(WINDOW * WINDOW):
        dy, dx = offset // WINDOW - WINDOW // 2, offset % WINDOW - WINDOW // 2
        step = (dy * width + dx) * heads
        place = tl.zeros([BLOCK, PADDED], tl.float32)
        if RELATIVE:
            place = _load(relative_ptr, row % heads * WINDOW * WINDOW + offset, valid, SIZE, PADDED)

        inside = _inside(row, rows, height, width, heads, dy, dx)
        key = _load(k_ptr, row + step, inside, SIZE, PADDED) + place
        exponent = tl.sum(q * key, 1) - lse
        if MASKED:
            exponent = tl.where(inside, exponent, -float("inf"))
        dlogit = tl.exp(exponent) * (tl.sum(grad * _load(v_ptr, row + step, inside, SIZE, PADDED), 1) - mean)
        dq += dlogit[:, None] * key
        if RELATIVE:
            tl.store(dlogit_ptr + tl.cast(offset, tl.int64) * rows + row, dlogit, valid)

        # The query that finds this row at this offset. Beyond the border its gradient loads as zero.
        inside = _inside(row, rows, height, width, heads, -dy, -dx)
        its_q = _load(q_ptr, row - step, inside, SIZE, PADDED)
        its_grad = _load(grad_ptr, row - step, inside, SIZE, PADDED)
        weight = tl.exp(tl.sum(its_q * (k + place), 1) - tl.load(lse_ptr + row - step, inside, other=0.0))
        dv += weight[:, None] * its_grad
        its_mean = tl.load(mean_ptr + row - step, inside, other=0.0)
        dk += (weight * (tl.sum(its_grad * v, 1) - its_mean))[:, None] * its_q
    _store(dq_ptr, row, valid, dq, SIZE, PADDED)
    _store(dk_ptr, row, valid, dk, SIZE, PADDED)
    _store(dv_ptr, row, valid, dv, SIZE, PADDED)


def _launch(kernel: Any, tensors: list[Tensor | None], window: int, relative: bool, masked: bool) -> None:
    assert tensors[0] is not None
    batch, height, width, heads, size = tensors[0].shape
    rows, padded = batch * height * width * heads, triton.next_power_of_2(size)
    block = max(1024 // padded, 1)
    kernel[(triton.cdiv(rows, block),)](
        *tensors, rows, height, width, heads,
        WINDOW=window, RELATIVE=relative, MASKED=masked, SIZE=size, PADDED=padded, BLOCK=block,
    )  # fmt: skip


class LocalAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, window: int, relative: Tensor | None, masked: bool
    ) -> Tensor:
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        relative = None if relative is None else relative.contiguous()
        out, lse = torch.empty_like(q), q.new_empty(q.shape[:-1], dtype=torch.float32)
        ctx.window, ctx.masked = window, masked
        _launch(_forward, [q, k, v, relative, out, lse], window, relative is not None, masked)
        ctx.save_for_backward(q, k, v, relative, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, relative, out, lse = ctx.saved_tensors
        grad = grad.contiguous()
        mean = (grad.float() * out).sum(-1)  # of the weights' gradients, under the weights
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        dlogits = None if relative is None else q.new_empty(ctx.window, ctx.window, *lse.shape)
        tensors = [q, k, v, relative, grad, lse, mean, dq, dk, dv, dlogits]
        _launch(_backward, tensors, ctx.window, relative is not None, ctx.masked)
        drelative = None if dlogits is None else torch.einsum("uvbyxh,byxhd->huvd", dlogits, q)
        return dq, dk, dv, None, drelative, None
