"""The attention and the MLP of the PVT family, on B x H x W x C tokens."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.patches import PatchEmbedding, on_tokens
from densevit.ops import backend
from densevit.ops.linear import linear
from densevit.ops.reduced_attention import reduced_attention

POOLED_SIDE = 7


class ReducedAttention(nn.Module):
    """Keys and values come from the map shrunk `ratio` times, or pooled to 7 x 7."""

    def __init__(self, width: int, heads: int, ratio: int, pooled: bool, eps: float) -> None:
        super().__init__()
        self.heads, self.pooled = heads, pooled
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.proj = nn.Linear(width, width)
        size = 1 if pooled else ratio
        self.reduce = PatchEmbedding(width, width, size, size, eps) if pooled or ratio > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        source = F.gelu(self.reduce(_pool(x))) if self.pooled else self.reduce(x)
        q, kv = _apply(self.q, x).flatten(1, 2), _apply(self.kv, source).flatten(1, 2)
        return _apply(self.proj, reduced_attention(q, kv, self.heads)).view(x.shape)


class ConvMLP(nn.Module):
    """Linear, perhaps a ReLU, perhaps a depthwise 3 x 3 convolution, GELU, Linear."""

    def __init__(self, width: int, hidden: int, conv: bool, relu: bool) -> None:
        super().__init__()
        self.relu = relu
        self.fc1 = nn.Linear(width, hidden)
        self.dwconv = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden) if conv else None
        self.fc2 = nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        x = _apply(self.fc1, x)
        if self.relu:
            x = x.relu()
        if self.dwconv is not None:
            x = on_tokens(self.dwconv, x)
        return _apply(self.fc2, F.gelu(x))


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _pool(x: Tensor) -> Tensor:
    if not backend.is_plain():
        return F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), POOLED_SIDE).permute(0, 2, 3, 1)
    # Adaptive pooling exports for one size only.
    rows, columns = (_averages(side, x) for side in x.shape[1:3])
    return columns @ (rows @ x.flatten(2)).unflatten(2, x.shape[2:])


def _averages(side: int, like: Tensor) -> Tensor:
    cell, position = (
        torch.arange(POOLED_SIDE, device=like.device)[:, None],
        torch.arange(side, device=like.device),
    )
    inside = ((position + 1) * POOLED_SIDE > cell * side) & (position * POOLED_SIDE < (cell + 1) * side)
    return inside.to(like.dtype) / inside.sum(1, keepdim=True)
