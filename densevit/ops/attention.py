"""Attention of every query to every key."""

from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend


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
        return F.scaled_dot_product_attention(
            q, k, v, None if bias is None else bias.to(q.dtype), dropout, scale=scale
        )
    logits = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    weights = (logits if bias is None else logits + bias).softmax(-1).to(v.dtype)
    return (F.dropout(weights, dropout) if dropout else weights) @ v
