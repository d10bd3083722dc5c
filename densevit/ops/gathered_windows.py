"""Window attention over all windows at once: the definition, and the path of GPUs and the compiler."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops.attention import attention
from densevit.ops.window_layout import Layout


def definition(qkv: Tensor, padding: Tensor, bias: Tensor, layout: Layout) -> Tensor:
    """B x T x 3C to B x T x C."""
    q, k, v = _split(_take(qkv, padding, layout.tokens), bias)
    out = attention(q, k, v, _window_bias(bias, layout, qkv.shape[0]))
    return _join(out, layout).index_select(1, layout.slots)


def fused(qkv: Tensor, padding: Tensor, bias: Tensor, layout: Layout) -> Tensor:
    """The definition on fused attention, with gathers where autograd would scatter with atomics.

    Of torch's CUDA kernels, the memory-efficient one gives a gradient for the bias.
    """
    q, k, v = _split(_ToWindows.apply(qkv, padding, layout.tokens, layout.slots), bias)
    # That kernel needs rows aligned to 8. Otherwise torch pads a copy for every window.
    area = bias.shape[-1]
    aligned = layout._replace(masks=None if layout.masks is None else F.pad(layout.masks, (0, -area % 8)))
    mask = _window_bias(F.pad(bias, (0, -area % 8)).to(q.dtype), aligned, qkv.shape[0])
    out = attention(q, k, v, mask[..., :area])
    return _FromWindows.apply(_join(out, layout), layout.tokens, layout.slots)


def _take(x: Tensor, padding: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([x, padding.expand(x.shape[0], 1, -1)], 1).index_select(1, tokens.flatten())


def _split(windows: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    """B x slots x 3C to three of (B·windows) x heads x N x d."""
    heads, area = bias.shape[:2]
    parts = windows.reshape(-1, area, 3, heads, windows.shape[-1] // (3 * heads)).unbind(2)
    return tuple(part.transpose(1, 2) for part in parts)


def _join(out: Tensor, layout: Layout) -> Tensor:
    return out.transpose(1, 2).reshape(-1, layout.tokens.numel(), out.shape[1] * out.shape[3])


def _window_bias(bias: Tensor, layout: Layout, batch: int) -> Tensor:
    if layout.masks is None:
        return bias[None]
    return bias + layout.masks.to(bias.dtype).index_select(0, layout.kinds.repeat(batch))[:, None]


class _ToWindows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, padding: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, slots)
        return _take(x, padding, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tokens, slots = ctx.saved_tensors
        is_padding = (tokens.view(1, 1, -1) == slots.shape[0]).to(grad.dtype)
        return grad.index_select(1, slots), (is_padding @ grad).sum((0, 1)), None, None


class _FromWindows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, windows: Tensor, tokens: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(tokens)
        return windows.index_select(1, slots)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _take(grad, grad.new_zeros(grad.shape[-1]), *ctx.saved_tensors), None, None
