"""Attention of every query to every key."""

from contextlib import nullcontext

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from densevit.ops import backend
from densevit.ops.cpu import attention as cpu
from densevit.ops.dropout import dropout as dropped

# Not cuDNN's, which builds a plan for each new shape, and is reported to give NaN gradients under masks.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_MOST_PAIRS = 2**20  # of a query and a key, whose weights a CPU holds


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(scale * q k^T + bias) v on B x heads x N x d. The scale defaults to 1 / sqrt(d)."""
    if bias is None and not dropout and backend.is_eager_cpu(q) and cpu.pays(q, k, v):
        return cpu.Attention.apply(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale)
    # A CPU's fused kernel does not use its bf16 instructions, and takes three times as long as two products.
    # Nor has it dropout, for which torch too takes products.
    is_slow = q.dtype == torch.bfloat16 and q.requires_grad and q.shape[-2] * k.shape[-2] <= _MOST_PAIRS
    if not (backend.is_plain() or (backend.is_eager_cpu(q) and (is_slow or dropout))):
        with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
            mask = None if bias is None else bias.to(q.dtype)
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    logits = q * (q.shape[-1] ** -0.5 if scale is None else scale) @ k.mT
    weights = (logits if bias is None else logits + bias).softmax(-1).to(v.dtype)
    return (dropped(weights, dropout) if dropout else weights) @ v
