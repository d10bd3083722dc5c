"""RoIAlign on channels-last maps. A program takes one bin, and visits each pixel under it once.

The backward pass adds atomically in float32, as torchvision's does, so its rounding varies between runs.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

CHANNELS = 256


def roi_align(
    table: Tensor,
    layout: Tensor,
    scales: Tensor,
    rois: Tensor,
    levels: Tensor,
    settings: tuple[int, int, bool],
) -> Tensor:
    """Takes and gives what `sparse_roi_align` does."""
    return _RoIAlign.apply(
        table.contiguous(), settings, layout, scales, rois.contiguous(), levels.contiguous()
    )


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, settings: tuple, *geometry: Tensor) -> Tensor:
        ctx.save_for_backward(*geometry)
        ctx.settings, ctx.shape = settings, table.shape
        bins = table.new_empty(len(geometry[-1]), settings[0], settings[0], table.shape[2])
        _launch(table, bins, geometry, settings, backward=False)
        return bins

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        table = grad.new_zeros(ctx.shape, dtype=torch.float32)
        _launch(table, grad.contiguous(), ctx.saved_tensors, ctx.settings, backward=True)
        return table.to(grad.dtype), None, None, None, None, None


def _launch(table: Tensor, bins: Tensor, geometry: tuple, settings: tuple, backward: bool) -> None:
    _, pixels, channels = table.shape
    _visit[(bins.shape[:3].numel(), triton.cdiv(channels, CHANNELS))](
        table, bins, *geometry, pixels, channels, *settings, BACKWARD=backward, CHANNELS=CHANNELS, num_warps=1
    )


@triton.jit(do_not_specialize=["pixels"])
def _visit(
    table, bins, layout, scales, rois, levels, pixels, channels,
    SIZE: tl.constexpr, RATIO: tl.constexpr, ALIGNED: tl.constexpr,
    BACKWARD: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    cell = tl.program_id(0)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    live = channel < channels
    roi = rois + cell // (SIZE * SIZE) * 5
    level = tl.load(levels + cell // (SIZE * SIZE))
    width, height = tl.load(layout + 3 * level), tl.load(layout + 3 * level + 1)
    scale = tl.load(scales + level)
    corner = tl.load(roi).to(tl.int64) * pixels + tl.load(layout + 3 * level + 2)
    x0, dx, nx, left, right = _samples(roi + 1, cell % SIZE, scale, width, SIZE, RATIO, ALIGNED)
    y0, dy, ny, top, bottom = _samples(roi + 2, cell // SIZE % SIZE, scale, height, SIZE, RATIO, ALIGNED)
    own = bins + cell.to(tl.int64) * channels + channel
    value = tl.load(own, live).to(tl.float32) if BACKWARD else tl.zeros((CHANNELS,), tl.float32)
    for y in range(top, bottom):
        row_weight = _weight(y, y0, dy, ny, height)
        for x in range(left, right):
            weight = row_weight * _weight(x, x0, dx, nx, width)
            pixel = table + (corner + y * width + x) * channels + channel
            if BACKWARD:
                tl.atomic_add(pixel, weight * value, live, sem="relaxed")
            else:
                value += weight * tl.load(pixel, live, other=0.0).to(tl.float32)
    if not BACKWARD:
        tl.store(own, value, live)


@triton.jit
def _samples(ends, index, scale, extent, SIZE: tl.constexpr, RATIO: tl.constexpr, ALIGNED: tl.constexpr):
    """Along one axis: a bin's first sample, their spacing and number, and the range of pixels they read."""
    start = tl.load(ends) * scale - 0.5 * ALIGNED
    length = tl.load(ends + 2) * scale - 0.5 * ALIGNED - start
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    step = tl.div_rn(length, SIZE * 1.0)  # an approximate quotient could round up to one more sample
    count = tl.full((), RATIO, tl.int32) if RATIO > 0 else tl.ceil(step).to(tl.int32)
    spacing = step / tl.maximum(count, 1)
    first = start + index * step + spacing / 2
    last = first + (count - 1) * spacing
    low = _clamp(tl.minimum(first, last), extent).to(tl.int32)
    high = _clamp(tl.maximum(first, last), extent).to(tl.int32)
    return first, spacing, count, low, tl.minimum(high + 2, extent)


@triton.jit
def _weight(pixel, first, spacing, count, extent):
    """A pixel's mean share of the samples. Those more than a pixel outside the map read nothing."""
    total = 0.0
    for sample in range(count):
        position = first + sample * spacing
        share = tl.maximum(1 - tl.abs(_clamp(position, extent) - pixel), 0.0)
        total += tl.where((position >= -1) & (position <= extent), share, 0.0)
    return total / tl.maximum(count, 1)


@triton.jit
def _clamp(position, extent):
    return tl.minimum(tl.maximum(position, 0.0), extent - 1.0)
