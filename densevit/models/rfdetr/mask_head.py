"""RF-DETR's masks: each is the product of a query's embedding with a map at a quarter of the image's size."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear
from densevit.layers.mlp import MLP
from densevit.layers.patches import on_tokens
from densevit.layers.residual import Residual

STRIDE = 4


class PixelBlock(nn.Module):
    """A depthwise convolution, LayerNorm, Linear and GELU, added to its B x H x W x C input."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm = nn.LayerNorm(width, 1e-6)
        self.linear = Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + F.gelu(self.linear(self.norm(on_tokens(self.depthwise, x))))


class MaskHead(nn.Module):
    """The map passes one block for each decoder layer. The proposals read it before the first.

    The published weights were trained without the map's last projection for the proposals, so we follow
    transformers in that, and not the `rfdetr` package, which has since added it.
    """

    compiled_methods = ("forward",)

    def __init__(self, width: int, layers: int, hidden: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(PixelBlock(width) for _ in range(layers))
        self.pixels = nn.Conv2d(width, width, 1)
        self.mlp = Residual("mlp", nn.LayerNorm(width), MLP(width, hidden))
        self.embed = Linear(width, width)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(
        self, features: Tensor, states: Tensor, size: Sequence[int], all_layers: bool
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """Embeddings (layers, batch, queries, C), an NCHW map for each layer, and a bias for each query."""
        maps = [on_tokens(lambda x: F.interpolate(x, size, mode="bilinear"), features)]
        for block in self.blocks:
            maps = [*maps, block(maps[-1])] if all_layers else [block(maps[-1])]
        # e . (W x + b) is (e W) . x + e . b, and there are far fewer queries than pixels.
        proposals, decoded = self.embed(self.mlp(states)).tensor_split([int(all_layers)])
        assert self.pixels.bias is not None
        offsets = (decoded * self.pixels.bias).sum(3)
        embeddings = decoded @ self.pixels.weight.flatten(1)
        if all_layers:
            embeddings, offsets = torch.cat([proposals, embeddings]), F.pad(offsets, (0, 0, 0, 0, 1, 0))
        return embeddings, [x.permute(0, 3, 1, 2) for x in maps], offsets + self.bias
