"""Window attention for CPUs: a cache's worth of windows at a time, keeping only the input.

Torch's fused CPU attention has no gradient for the bias, and falls back to keeping every logit.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.cpu.bands import cache_bands
from densevit.ops.window_layout import Layout


def attend(qkv: Tensor, padding: Tensor, bias: Tensor, layout: Layout) -> Tensor:
    """B x T x 3C to B x T x C."""
    return _Attend.apply(qkv.flatten(0, 1), padding, bias, layout).unflatten(0, qkv.shape[:2])


class _Band:
    """Moves some windows between rows of tokens and (windows·heads) x N x d matrices."""

    def __init__(self, rows: Tensor, total: int, heads: int) -> None:
        self.windows, self.area = rows.shape
        self.heads = heads
        self.rows = rows.flatten()  # padding has the row `total`, one past the last token
        self.readable = self.rows.clamp(max=total - 1)
        self.is_padding = self.rows == total

    def read(self, tokens: Tensor, padding: Tensor, parts: int) -> Tensor:
        taken = tokens.index_select(0, self.readable)
        taken[self.is_padding] = padding
        return taken.view(self.windows, self.area, parts, self.heads, -1).permute(2, 0, 3, 1, 4).flatten(1, 2)

    def write(self, tokens: Tensor, *parts: Tensor) -> Tensor:
        """Puts the parts side by side into their rows of `tokens`, and returns those rows."""
        rows = torch.stack([part.unflatten(0, (-1, self.heads)).transpose(1, 2) for part in parts], 2)
        rows = rows.view(len(self.rows), -1)
        tokens.index_copy_(0, self.rows, rows)
        return rows


def _attention(
    qkv: Tensor, padding: Tensor, bias: Tensor, layout: Layout
) -> Iterator[tuple[_Band, Tensor, Tensor]]:
    """Yields each band with its q, k and v, and its attention weights."""
    (heads, area), size, total = bias.shape[:2], len(layout.slots), len(qkv)
    starts = torch.arange(0, total, size)[:, None, None]
    rows = torch.where(layout.tokens == size, total, layout.tokens + starts).flatten(0, 1)
    kinds = layout.kinds.repeat(total // size)
    biases = (bias.expand(4, -1, -1, -1) if layout.masks is None else bias + layout.masks[:, None]).to(qkv)
    for part in cache_bands(len(rows), area * (2 * qkv.shape[1] + heads * area)):
        band = _Band(rows[part], total, heads)
        q, k, _ = windows = band.read(qkv, padding, 3)
        logits = biases.index_select(0, kinds[part]).flatten(0, 1)
        weights = logits.baddbmm_(q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)
        if layout.masks is not None and weights.dtype != torch.float64:
            # exp(-100) is subnormal, and many CPUs multiply such numbers a hundred times slower.
            torch.threshold_(weights, 1e-30, 0.0)
        yield band, windows, weights


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, padding: Tensor, bias: Tensor, layout: Layout) -> Tensor:
        ctx.layout = layout
        ctx.save_for_backward(qkv, padding, bias)
        out = qkv.new_empty(len(qkv) + 1, qkv.shape[1] // 3)
        with torch.autocast("cpu", enabled=False):
            for band, (_, _, v), weights in _attention(qkv, padding, bias, layout):
                band.write(out, weights @ v)
        return out[:-1]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, padding, bias = ctx.saved_tensors
        grad_qkv = qkv.new_empty(len(qkv) + 1, qkv.shape[1])
        grad_padding, grad_bias = torch.zeros_like(padding, dtype=bias.dtype), torch.zeros_like(bias)
        for band, (q, k, v), weights in _attention(qkv, padding, bias, ctx.layout):
            (grad,) = band.read(grad_out, grad_out.new_zeros(()), 1)
            grad_logits = torch._softmax_backward_data(grad @ v.mT, weights, -1, weights.dtype)
            grad_bias += grad_logits.unflatten(0, (-1, band.heads)).sum(0)
            grad_logits *= q.shape[-1] ** -0.5
            rows = band.write(grad_qkv, grad_logits @ k, grad_logits.mT @ q, weights.mT @ grad)
            grad_padding += rows[band.is_padding].sum(0)
        return grad_qkv[:-1], grad_padding, grad_bias, None
