"""The pyramid's enlarge-shift-add in one pass. The backward pass gathers, so it is deterministic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.bilinear import first_reader, locate, position, readers, reading, sample, share

PIXELS, CHANNELS = 16, 128


def enlarge_shift_add(fine: Tensor, taps: Tensor, side: int, align_corners: bool) -> Tensor:
    """Adds to `fine` [B, H, W, C] each enlarged and shifted tap of `taps` [B, h, w, side * side * C]."""
    return _EnlargeShiftAdd.apply(fine.contiguous(), taps.contiguous(), side, align_corners)


class _EnlargeShiftAdd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fine: Tensor, taps: Tensor, side: int, align_corners: bool) -> Tensor:
        batch, height, width, channels = fine.shape
        ctx.axes = (taps.shape[1], height, align_corners), (taps.shape[2], width, align_corners)
        ctx.side, ctx.shape, ctx.dtype = side, taps.shape, taps.dtype
        result, pixels = torch.empty_like(fine), batch * height * width
        _forward[(triton.cdiv(pixels, PIXELS), triton.cdiv(channels, CHANNELS))](
            fine, taps, result, pixels, channels, *reading(*ctx.axes[0]), *reading(*ctx.axes[1]),
            SIDE=side, PIXELS=PIXELS, CHANNELS=CHANNELS,
        )  # fmt: skip
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (rows, columns), (batch, h, w, _), channels = ctx.axes, ctx.shape, grad.shape[3]
        result, pixels = grad.new_empty(ctx.shape, dtype=ctx.dtype), batch * h * w
        _backward[(triton.cdiv(pixels, PIXELS), triton.cdiv(channels, CHANNELS), ctx.side**2)](
            grad.contiguous(), result, pixels, channels,
            *reading(*rows), *readers(*rows), *reading(*columns), *readers(*columns),
            SIDE=ctx.side, PIXELS=PIXELS, CHANNELS=CHANNELS,
        )  # fmt: skip
        return grad, result, None, None


@triton.jit
def _forward(
    fine, taps, result, pixels, channels,
    h, height, y_scale, y_offset, w, width, x_scale, x_offset,
    SIDE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    live = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    image, row, column = locate(pixel, height, width)
    places = pixel[:, None] * channels + channel[None, :]
    total = tl.load(fine + places, live, other=0.0).to(tl.float32)
    for tap in range(SIDE * SIDE):
        y, x = row + tap // SIDE - SIDE // 2, column + tap % SIDE - SIDE // 2
        inside = live & ((y >= 0) & (y < height) & (x >= 0) & (x < width))[:, None]
        total += sample(
            taps + tap * channels, image, y, x, h, w, y_scale, y_offset, x_scale, x_offset,
            SIDE * SIDE * channels, channel, inside,
        )  # fmt: skip
    tl.store(result + places, total, live)


@triton.jit
def _backward(
    grad, result, pixels, channels,
    h, height, y_scale, y_offset, y_inverse, y_readers,
    w, width, x_scale, x_offset, x_inverse, x_readers,
    SIDE: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """One tap of each source pixel sums over the output pixels that it reached."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    tap = tl.program_id(2)
    live = (pixel < pixels)[:, None] & (channel < channels)[None, :]
    image, row, column = locate(pixel, h, w)
    top, left = first_reader(row, y_inverse, y_offset), first_reader(column, x_inverse, x_offset)
    total = tl.zeros((PIXELS, CHANNELS), tl.float32)
    for i in range(y_readers):
        y = top + i - tap // SIDE + SIDE // 2
        row_share = share(position(top + i, h, y_scale, y_offset), row)
        for j in range(x_readers):
            x = left + j - tap % SIDE + SIDE // 2
            weight = row_share * share(position(left + j, w, x_scale, x_offset), column)
            inside = (
                (top + i < height) & (left + j < width) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
            )
            start = ((image * height + y) * width + x) * channels
            loaded = tl.load(grad + start[:, None] + channel[None, :], live & inside[:, None], other=0.0)
            total += weight[:, None] * loaded.to(tl.float32)
    tl.store(result + ((pixel * SIDE * SIDE + tap) * channels)[:, None] + channel[None, :], total, live)
