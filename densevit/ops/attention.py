"""Attention of every query to every key."""

from contextlib import nullcontext

from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from densevit.ops import backend

# Not cuDNN's, which builds a plan for each new shape, and is reported to give NaN gradients under masks.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """softmax(scale * q k^T + bias) v on B x heads x N x d. The scale defaults to 1 / sqrt(d)."""
    if not backend.is_plain():
        with sdpa_kernel(_KERNELS) if q.is_cuda else nullcontext():
            mask = None if bias is None else bias.to(q.dtype)
            return F.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = (logits if bias is None else logits + bias).softmax(-1).to(v.dtype)
    return (F.dropout(weights, dropout) if dropout else weights) @ v
