"""The attention and the MLP of the PVT family, on B x H x W x C tokens."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.patches import PatchEmbedding, on_tokens
from densevit.ops import backend
from densevit.ops.cache_bands import cache_bands
from densevit.ops.linear import linear
from densevit.ops.pooling import adaptive_average
from densevit.ops.reduced_attention import reduced_attention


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
        if self.pooled:
            source = F.gelu(self.reduce(on_tokens(partial(adaptive_average, size=7), x)))
        else:
            source = self.reduce(x)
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
        if not backend.is_eager_cpu(x):
            return self._transform(x)
        # The hidden map is up to eight times as large as x. A CPU is quicker on it a piece at a time.
        per_row = x.shape[2] * self.fc1.out_features
        groups = _split(x, cache_bands(len(x), x.shape[1] * per_row, x.device), 0)
        # Several only if groups are single images.
        bands = cache_bands(x.shape[1], per_row, x.device, least=20)
        if len(groups) == len(bands) == 1:
            return self._transform(x)
        pieces = [piece for group in groups for piece in self._transform_bands(_split(group, bands, 1))]
        return torch.cat([piece.flatten(0, 1) for piece in pieces]).view(x.shape)

    def _transform_bands(self, bands: Sequence[Tensor]) -> Iterator[Tensor]:
        """Each band is given its neighbours' nearest rows, for the convolution."""
        for index, band in enumerate(bands):
            above = [neighbour[:, -1:] for neighbour in bands[max(index - 1, 0) : index]]
            below = [neighbour[:, :1] for neighbour in bands[index + 1 : index + 2]]
            yield self._transform(torch.cat([*above, band, *below], 1)).narrow(1, len(above), band.shape[1])

    def _transform(self, x: Tensor) -> Tensor:
        x = _apply(self.fc1, x)
        if self.relu:
            x = x.relu()
        if self.dwconv is not None:
            x = on_tokens(self.dwconv, x)
        return _apply(self.fc2, F.gelu(x))


def _apply(layer: nn.Linear, x: Tensor) -> Tensor:
    return linear(x, layer.weight, layer.bias)


def _split(x: Tensor, bands: Sequence[slice], axis: int) -> Sequence[Tensor]:
    # Slices would each cost a gradient of the whole size.
    return x.split([band.stop - band.start for band in bands], axis)
