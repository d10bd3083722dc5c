"""The attention and the MLP of the PVT family, on B x H x W x C tokens."""

from functools import partial

from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear
from densevit.layers.patches import PatchEmbedding, on_tokens
from densevit.ops.casting import autocast_input
from densevit.ops.convolutions import depthwise_gelu
from densevit.ops.cpu.bands import in_bands
from densevit.ops.pooling import adaptive_average
from densevit.ops.reduced_attention import reduced_attention


class ReducedAttention(nn.Module):
    """Keys and values come from the map shrunk `ratio` times, or pooled to 7 x 7."""

    def __init__(self, width: int, heads: int, ratio: int, pooled: bool, eps: float) -> None:
        super().__init__()
        self.heads, self.pooled = heads, pooled
        self.q = Linear(width, width)
        self.kv = Linear(width, 2 * width)
        self.proj = Linear(width, width)
        size = 1 if pooled else ratio
        self.reduce = PatchEmbedding(width, width, size, size, eps) if pooled or ratio > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        x = autocast_input(x)  # once, for both its readers
        if self.pooled:
            source = F.gelu(self.reduce(on_tokens(partial(adaptive_average, size=7), x)))
        else:
            source = self.reduce(x)
        q, kv = self.q(x).flatten(1, 2), self.kv(source).flatten(1, 2)
        return self.proj(reduced_attention(q, kv, self.heads)).view(x.shape)


class DepthwiseGELU(nn.Conv2d):
    """A depthwise 3 x 3 convolution and GELU, which a GPU can do in one pass."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 3, padding=1, groups=width)

    def forward(self, x: Tensor) -> Tensor:
        assert self.bias is not None
        return depthwise_gelu(x, self.weight, self.bias)


class ConvMLP(nn.Module):
    """Linear, perhaps a ReLU, perhaps a depthwise 3 x 3 convolution, GELU, Linear."""

    def __init__(self, width: int, hidden: int, conv: bool, relu: bool) -> None:
        super().__init__()
        self.relu = relu
        self.fc1 = Linear(width, hidden)
        self.dwconv = DepthwiseGELU(hidden) if conv else None
        self.fc2 = Linear(hidden, width)

    @in_bands(halo=1)
    def forward(self, x: Tensor) -> Tensor:
        x = self.fc1(x)
        if self.relu:
            x = x.relu()
        return self.fc2(F.gelu(x) if self.dwconv is None else self.dwconv(x))
