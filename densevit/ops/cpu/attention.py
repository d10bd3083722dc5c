"""Attention by oneDNN's products, a band of queries at a time. Torch's fused kernel multiplies with MKL."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.cpu import linear as products
from densevit.ops.cpu.bands import cache_bands
from densevit.ops.cpu.linear import linear, weight_gradient

LEAST_PAIRS = 2**19  # of a query and a key; with fewer, the fused kernel is as fast
LEAST_QUERIES = 512  # each band reads all the keys and values


def pays(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if torch.jit.is_tracing() or not (products.has_onednn() and products.pays(q)):
        return False
    if not torch.backends.cuda.flash_sdp_enabled():  # the caller's `sdpa_kernel`, as for second derivatives
        return False
    return k.shape == v.shape and q.shape[:-2] == k.shape[:-2] and q.shape[-2] * k.shape[-2] >= LEAST_PAIRS


class Attention(torch.autograd.Function):
    """Keeps no weights, and computes them again for the gradients."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        ctx.scale, ctx.bands = scale, cache_bands(q.shape[-2], k.shape[-2], LEAST_QUERIES)
        ctx.save_for_backward(q, k, v)
        result = torch.empty_like(q)
        for head in np.ndindex(q.shape[:-2]):
            keys, values = k[head] * scale, v[head].T.contiguous()
            for rows in ctx.bands:
                result[head][rows] = linear(_weights(q[head][rows].contiguous(), keys), values, None)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        grad_q, grad_k, grad_v = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for head in np.ndindex(q.shape[:-2]):
            keys, values = k[head] * ctx.scale, v[head].contiguous()
            key_columns = keys.T.contiguous()
            for rows in ctx.bands:
                queries, part = q[head][rows].contiguous(), grad[head][rows].contiguous()
                weights, grad_logits = _weights(queries, keys), linear(part, values, None)
                torch._softmax_backward_data(grad_logits, weights, -1, q.dtype, grad_input=grad_logits)
                grad_q[head][rows] = linear(grad_logits, key_columns, None)
                grad_k[head].add_(weight_gradient(grad_logits, queries), alpha=ctx.scale)
                grad_v[head].add_(weight_gradient(weights, part))
        return grad_q, grad_k, grad_v, None


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    logits = linear(queries, keys, None)
    return torch.softmax(logits, -1, out=logits)
