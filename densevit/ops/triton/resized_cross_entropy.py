"""Resize, cross-entropy, accuracy and the gradient in one pass.

A program takes a cell between four source pixels, with all classes, and walks the resized pixels inside it.
Each corner's gradient is stored apart and summed by torch, so the result is deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.bilinear import first_from, position, readers, reading


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    cells = logits.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
    return _CrossEntropy.apply(
        cells, labels.contiguous(), weights.contiguous(), *logits.shape[2:], align_corners
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, h: int, w: int, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        (cells, classes), (_, height, width) = logits.shape, labels.shape
        rows, columns = (h, height, align_corners), (w, width, align_corners)
        losses, right = weights.new_empty(cells), torch.empty_like(labels, dtype=torch.bool)
        # In fp16, a gradient that is not yet scaled could overflow or vanish.
        wide = torch.float32 if logits.dtype == torch.float16 else logits.dtype
        corners = logits.new_empty(4, cells, classes, dtype=wide)
        padded = max(1 << (int(classes) - 1).bit_length(), 32)
        _cells[(cells,)](
            logits, labels, weights, losses, right, corners,
            *reading(*rows), readers(*rows)[0], *reading(*columns), readers(*columns)[0],
            CLASSES=int(classes), PADDED=padded, num_warps=min(max(padded // 256, 1), 16),
        )  # fmt: skip
        ctx.save_for_backward(corners.sum(0))
        ctx.mark_non_differentiable(right)
        ctx.dtype = logits.dtype
        return losses.sum(), right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return (ctx.saved_tensors[0].float() * grad).to(ctx.dtype), None, None, None, None, None


@triton.jit
def _cells(
    logits, labels, weights, losses, right, corners,
    h, height, y_scale, y_offset, y_inverse, w, width, x_scale, x_offset, x_inverse,
    CLASSES: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0)
    image, row, column = (cell // (h * w)).to(tl.int64), cell // w % h, cell % w
    channel = tl.arange(0, PADDED)
    real = channel < CLASSES
    # The last cells wrap around. Their far corners have no share, so they write the zeros at the edge.
    upper, lower, after = (image * h + row) * w, (image * h + (row + 1) % h) * w, (column + 1) % w
    a, b = (upper + column) * CLASSES + channel, (upper + after) * CLASSES + channel
    c, d = (lower + column) * CLASSES + channel, (lower + after) * CLASSES + channel
    z_a, z_b = tl.load(logits + a, real, 0.0).to(tl.float32), tl.load(logits + b, real, 0.0).to(tl.float32)
    z_c, z_d = tl.load(logits + c, real, 0.0).to(tl.float32), tl.load(logits + d, real, 0.0).to(tl.float32)
    zero = tl.zeros((PADDED,), tl.float32)
    grad_a, grad_b, grad_c, grad_d, loss = zero, zero, zero, zero, 0.0
    x_start = first_from(column, w, width, x_inverse, x_offset)
    x_end = first_from(column + 1, w, width, x_inverse, x_offset)
    for y in range(
        first_from(row, h, height, y_inverse, y_offset), first_from(row + 1, h, height, y_inverse, y_offset)
    ):
        down = tl.maximum(position(y, h, y_scale, y_offset) - row, 0.0)
        left = z_a + down * (z_c - z_a)
        slope = tl.where(real, z_b + down * (z_d - z_b) - left, 0.0)
        left = tl.where(real, left, float("-inf"))
        grad_both, grad_far = zero, zero
        for x in range(x_start, x_end):
            pixel = (image * height + y) * width + x
            label, weight = tl.load(labels + pixel), tl.load(weights + pixel)
            across = tl.maximum(position(x, w, x_scale, x_offset) - column, 0.0)
            z, is_label = left + across * slope, channel == label.to(tl.int32)
            best, picked = tl.max(z, 0), tl.sum(tl.where(is_label, z, 0.0), 0)
            exps = tl.exp(z - best)
            total = tl.sum(exps, 0)
            # A label outside the classes must not pass unnoticed.
            picked = tl.where((label >= 0) & (label < CLASSES), picked, float("nan"))
            loss += weight * (best - picked + tl.log(total))
            tl.store(right + pixel, picked == best)
            grad = exps * (weight / total) - tl.where(is_label, weight, 0.0)
            grad_both += grad
            grad_far += across * grad
        grad_near = grad_both - grad_far
        grad_a, grad_b = grad_a + (1 - down) * grad_near, grad_b + (1 - down) * grad_far
        grad_c, grad_d = grad_c + down * grad_near, grad_d + down * grad_far
    plane = tl.num_programs(0).to(tl.int64) * CLASSES
    tl.store(losses + cell, loss)
    tl.store(corners + a, grad_a, real)
    tl.store(corners + plane + b, grad_b, real)
    tl.store(corners + 2 * plane + c, grad_c, real)
    tl.store(corners + 3 * plane + d, grad_d, real)
