"""Resize, cross-entropy and accuracy in one pass. The backward pass gathers, so it is deterministic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.bilinear import first_reader, locate, position, readers, reading, sample, share


def cross_entropy(
    logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    return _CrossEntropy.apply(
        logits.permute(0, 2, 3, 1).contiguous(), labels.contiguous(), weights.contiguous(), align_corners
    )


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, weights: Tensor, align_corners: bool
    ) -> tuple[Tensor, Tensor]:
        (_, h, w, classes), (_, height, width) = logits.shape, labels.shape
        ctx.axes = (h, height, align_corners), (w, width, align_corners)
        log_sums, losses = torch.empty_like(weights), torch.empty_like(weights)
        right = torch.empty_like(labels, dtype=torch.bool)
        _forward[(triton.cdiv(labels.numel(), 64),)](
            logits, labels, log_sums, losses, right, labels.numel(), classes,
            *reading(*ctx.axes[0]), *reading(*ctx.axes[1]), PIXELS=64, CLASSES=32,
        )  # fmt: skip
        ctx.save_for_backward(logits, labels, weights, log_sums)
        ctx.mark_non_differentiable(right)
        return (losses * weights).sum(), right

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        logits, labels, weights, log_sums = ctx.saved_tensors
        (rows, columns), classes = ctx.axes, logits.shape[3]
        result = torch.empty_like(logits)
        _backward[(logits.numel() // classes, triton.cdiv(classes, 32))](
            logits, labels, weights, log_sums, grad, result, classes,
            *reading(*rows), *readers(*rows), *reading(*columns), *readers(*columns),
            PIXELS=8, CLASSES=32, num_warps=1,
        )  # fmt: skip
        return result, None, None, None


@triton.jit
def _forward(
    logits, labels, log_sums, losses, right, pixels, classes,
    h, height, y_scale, y_offset, w, width, x_scale, x_offset,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    live = pixel < pixels
    image, y, x = locate(pixel, height, width)
    label = tl.load(labels + pixel, live, other=0)
    best = tl.full((PIXELS,), float("-inf"), tl.float32)
    total = tl.zeros((PIXELS,), tl.float32)
    picked = tl.zeros((PIXELS,), tl.float32)
    for start in range(0, classes, CLASSES):
        channel = start + tl.arange(0, CLASSES)
        real = (channel < classes)[None, :]
        mask = live[:, None] & real
        z = sample(logits, image, y, x, h, w, y_scale, y_offset, x_scale, x_offset, classes, channel, mask)
        picked += tl.sum(tl.where(channel[None, :] == label[:, None], z, 0.0), 1)
        z = tl.where(real, z, float("-inf"))
        higher = tl.maximum(best, tl.max(z, 1))
        total = total * tl.exp(best - higher) + tl.sum(tl.exp(z - higher[:, None]), 1)
        best = higher
    # A label outside the classes must not pass unnoticed.
    picked = tl.where((label >= 0) & (label < classes), picked, float("nan"))
    tl.store(log_sums + pixel, best + tl.log(total), live)
    tl.store(losses + pixel, best - picked + tl.log(total), live)
    tl.store(right + pixel, picked == best, live)


@triton.jit
def _backward(
    logits, labels, weights, log_sums, grad, result, classes,
    h, height, y_scale, y_offset, y_inverse, y_readers,
    w, width, x_scale, x_offset, x_inverse, x_readers,
    PIXELS: tl.constexpr, CLASSES: tl.constexpr,
):  # fmt: skip
    """One source pixel sums over the resized pixels that read it."""
    source = tl.program_id(0).to(tl.int64)
    image, row, column = locate(source, h, w)
    channel = tl.program_id(1) * CLASSES + tl.arange(0, CLASSES)
    total = tl.zeros((PIXELS, CLASSES), tl.float32)
    for step in range(y_readers):
        y = first_reader(row, y_inverse, y_offset) + step + tl.zeros((PIXELS,), tl.int32)
        for start in range(0, x_readers, PIXELS):
            x = first_reader(column, x_inverse, x_offset) + start + tl.arange(0, PIXELS)
            live = (y < height) & (x < width)
            mask = live[:, None] & (channel < classes)[None, :]
            pixel = (image * height + y) * width + x
            weight = tl.load(weights + pixel, live, other=0.0)
            weight *= share(position(y, h, y_scale, y_offset), row)
            weight *= share(position(x, w, x_scale, x_offset), column)
            z = sample(
                logits, image, y, x, h, w, y_scale, y_offset, x_scale, x_offset, classes, channel, mask
            )
            probability = tl.exp(tl.minimum(z - tl.load(log_sums + pixel, live, other=0.0)[:, None], 0.0))
            is_label = channel[None, :] == tl.load(labels + pixel, live, other=0)[:, None]
            total += weight[:, None] * (probability - is_label.to(tl.float32))
    tl.store(result + source * classes + channel, tl.sum(total, 0) * tl.load(grad), channel < classes)
