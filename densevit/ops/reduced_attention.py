"""Attention of many queries to few keys, as in PVT."""

import torch
from torch import Tensor

from densevit.ops import backend
from densevit.ops.attention import attention


def reduced_attention(q: Tensor, kv: Tensor, heads: int) -> Tensor:
    """Queries B x N x C, and keys beside values B x M x 2C, to B x N x C."""
    batch, count, width = q.shape
    if not backend.is_plain() and torch.is_grad_enabled():
        # Fused attention's backward pass is parallel over images, heads and at best keys. With one head
        # and few keys most processors would idle, so groups of queries pose as images.
        for groups in (16, 4):
            if count % groups == 0 and groups * kv.shape[1] <= count:
                q = q.reshape(batch * groups, -1, width)
                kv = kv[:, None].expand(-1, groups, -1, -1).flatten(0, 1)
                break
    q, k, v = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in (q, *kv.chunk(2, 2)))
    return attention(q, k, v).transpose(1, 2).reshape(batch, count, width)
