"""Factorized attention with its convolutional position term (CoaT, arXiv 2104.06399)."""

import torch
from torch import Tensor

from densevit.ops import backend
from densevit.ops.convolutions import depthwise


def factorized_attention(qkv: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    """Q (softmax(K)^T V) / sqrt(d) + Q * conv(V) for each path and head; the softmax runs over tokens.

    Args:
        qkv: [B, H, W, paths, 3, heads, d].
        kernel, bias: The depthwise convolution, [paths * heads * d, 1, k, k] and [paths * heads * d].

    Returns:
        [B, H, W, paths, heads, d].
    """
    if backend.uses_kernel(factorized_attention, qkv, kernel, bias):
        from densevit.ops.triton import factorized_attention as kernels

        return kernels.factorized_attention(qkv, kernel, bias)
    q, k, v = qkv.unbind(4)
    position = depthwise(v.flatten(3), kernel, bias).view(v.shape)
    if backend.is_plain():
        weights = k.flatten(1, 2).softmax(1).to(v.dtype)
        context = torch.einsum("bnphk,bnphv->bphkv", weights, v.flatten(1, 2))
        return torch.einsum("byxphk,bphkv->byxphv", q, context) * q.shape[-1] ** -0.5 + q * position
    # Tokens go last for the softmax, where its kernels are fast: [B, paths, heads, d, N].
    weights = k.flatten(1, 2).movedim(1, -1).softmax(-1, dtype=k.dtype)
    context = weights @ v.flatten(1, 2).movedim(1, -2) * q.shape[-1] ** -0.5
    attended = q.flatten(1, 2).movedim(1, -2) @ context
    return torch.add(position * q, attended.movedim(-2, 1).unflatten(1, q.shape[1:3]))
