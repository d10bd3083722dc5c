"""A depthwise 3x3 convolution and GELU in one pass. The backward pass convolves again."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

PIXELS, CHANNELS = 32, 64
RUN = 8  # tiles whose share of the weights' gradient one program adds up


def depthwise_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    # Inductor would take four axes for NCHW, and copy them to its own idea of channels-last.
    rows, taps = x.flatten(0, 2).contiguous(), torch.cat([weight.flatten(1).T, bias[None]])
    return _DepthwiseGelu.apply(rows, taps, *x.shape[1:3]).view(x.shape)


class _DepthwiseGelu(torch.autograd.Function):
    """`x` is [B * H * W, C], and `taps` [10, C]: the kernel's nine, and the bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, height: int, width: int) -> Tensor:
        ctx.save_for_backward(x, taps)
        ctx.sizes = sizes = x.shape[0], height, width, x.shape[1]
        result = torch.empty_like(x)
        _convolve[_grid(x, PIXELS)](x, taps, result, *sizes, GELU=True, PIXELS=PIXELS, CHANNELS=CHANNELS)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, taps = ctx.saved_tensors
        grid, tile = _grid(x, RUN * PIXELS), dict(PIXELS=PIXELS, CHANNELS=CHANNELS)
        inner, grad_x = torch.empty_like(x), torch.empty_like(x)
        partial = x.new_empty(grid[0], *taps.shape, dtype=torch.float32)
        _through_gelu[grid](x, taps, grad.contiguous(), inner, partial, *ctx.sizes, RUN=RUN, **tile)
        _convolve[_grid(x, PIXELS)](inner, taps[:9].flip(0), grad_x, *ctx.sizes, GELU=False, **tile)
        return grad_x, partial.sum(0).to(taps.dtype), None, None


def _grid(x: Tensor, pixels: int) -> tuple[int, int]:
    return (x.shape[0] + pixels - 1) // pixels, (x.shape[1] + CHANNELS - 1) // CHANNELS


@triton.jit
def _tile(number, pixels, channels, PIXELS, CHANNELS):
    """A tile's pixels [P, 1] and channels [1, C], and which of them exist."""
    pixel = (number.to(tl.int64) * PIXELS + tl.arange(0, PIXELS))[:, None]
    channel = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    return pixel, channel, (pixel < pixels) & (channel < channels)


@triton.jit
def _under(x, tap, pixel, channel, live, height, width, channels):
    """The values under one tap, in float32, with zeros outside the map."""
    dy, dx = tap // 3 - 1, tap % 3 - 1
    row, column = pixel // width % height + dy, pixel % width + dx
    inside = live & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return tl.load(x + (pixel + dy * width + dx) * channels + channel, inside, other=0.0).to(tl.float32)


@triton.jit
def _convolved(x, taps, pixel, channel, live, height, width, channels, BIASED: tl.constexpr):
    total = tl.zeros(live.shape, tl.float32)
    for tap in tl.static_range(9 + BIASED):
        weight = tl.load(taps + tap * channels + channel, channel < channels, other=0.0)
        total += (
            weight if tap == 9 else weight * _under(x, tap, pixel, channel, live, height, width, channels)
        )
    return total


@triton.jit
def _normal_cdf(z):
    return 0.5 + 0.5 * tl.erf(z * 0.7071067811865476)


@triton.jit
def _convolve(
    x, taps, result, pixels, height, width, channels,
    GELU: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    pixel, channel, live = _tile(tl.program_id(0), pixels, channels, PIXELS, CHANNELS)
    z = _convolved(x, taps, pixel, channel, live, height, width, channels, GELU)
    tl.store(result + pixel * channels + channel, z * _normal_cdf(z) if GELU else z, live)


@triton.jit
def _through_gelu(
    x, taps, grad, inner, partial, pixels, height, width, channels,
    RUN: tl.constexpr, PIXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """The gradient of the convolution's output, and this run's part of that of `taps`."""
    rows = tl.arange(0, 16)[:, None]
    sums = tl.zeros((16, CHANNELS), tl.float32)
    for step in range(RUN):
        number = tl.program_id(0) * RUN + step
        pixel, channel, live = _tile(number, pixels, channels, PIXELS, CHANNELS)
        z = _convolved(x, taps, pixel, channel, live, height, width, channels, True)
        slope = _normal_cdf(z) + z * tl.exp(-0.5 * z * z) * 0.3989422804014327
        g = slope * tl.load(grad + pixel * channels + channel, live, other=0.0)
        tl.store(inner + pixel * channels + channel, g, live)
        for tap in tl.static_range(10):
            term = g if tap == 9 else g * _under(x, tap, pixel, channel, live, height, width, channels)
            sums += tl.where(rows == tap, tl.sum(term, 0)[None, :], 0.0)
    own = (tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    start = tl.program_id(0).to(tl.int64) * 10
    tl.store(partial + (start + rows) * channels + own, sums, (rows < 10) & (own < channels))
