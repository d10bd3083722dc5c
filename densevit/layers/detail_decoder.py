"""A light decoder that joins what a backbone knows to the detail that only the image still has."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear

STRIDES = (16, 8, 4, 2)  # that of the tokens, and those that levels can have


def conv_block(channels: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(channels, width, 3, padding=1), nn.GELU())


class Unpatch(Linear):
    """Makes `side` x `side` pixels of each token: a 1x1 convolution and a pixel shuffle, channels last."""

    def __init__(self, channels: int, width: int, side: int) -> None:
        super().__init__(channels, side * side * width)
        self.side, self.width = side, width

    def forward(self, tokens: Tensor) -> Tensor:
        side, (batch, _, height, width) = self.side, tokens.shape
        x = super().forward(tokens.permute(0, 2, 3, 1)).reshape(batch, height, width, side, side * self.width)
        return x.transpose(2, 3).reshape(batch, height * side, width * side, self.width).permute(0, 3, 1, 2)


class DetailDecoder(nn.Module):
    """Mixes the backbone's maps into tokens, and enlarges those to levels, adding a small CNN's map to each.

    Args:
        in_channels: Those of the backbone's maps, which may have any strides.
        bands: Those of the image, whose sides are multiples of 16.
        widths: One for each of `STRIDES`.
        strides: Those of the levels, each half the one before.
    """

    compiled_methods = ("forward",)

    def __init__(
        self, in_channels: Sequence[int], bands: int, widths: Sequence[int], strides: Sequence[int]
    ) -> None:
        super().__init__()
        first = STRIDES.index(strides[0])
        rising, levels = widths[: first - 1 : -1], widths[first : first + len(strides)]
        self.mix = nn.Sequential(Linear(sum(in_channels), widths[0]), nn.GELU())
        self.unpatch = Unpatch(widths[0], levels[0], STRIDES[0] // strides[0])
        # An even kernel keeps each cell's centre where bilinear resizing expects it.
        self.stem = nn.ModuleList(
            nn.Sequential(nn.Conv2d(before, width, 4, 2, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU(True))
            for before, width in pairwise((bands, *rising))
        )
        self.narrow = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in pairwise(levels))
        self.fuse = nn.ModuleList(conv_block(width, width) for width in levels)

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The tokens as a map, and then the levels."""
        details = [images.contiguous(memory_format=torch.channels_last)]
        for block in self.stem:
            details.append(block(details[-1]))
        grid = [side // STRIDES[0] for side in images.shape[2:]]
        tokens = torch.cat([_on_grid(each, grid).permute(0, 2, 3, 1) for each in maps], dim=3)
        tokens = self.mix(tokens).permute(0, 3, 1, 2)
        levels = [self.fuse[0](details.pop() + self.unpatch(tokens))]
        for narrow, fuse in zip(self.narrow, self.fuse[1:], strict=True):
            levels.append(fuse(details.pop() + doubled(narrow(levels[-1]))))
        return tokens, *levels


def doubled(x: Tensor) -> Tensor:
    return F.interpolate(x, scale_factor=2.0, mode="bilinear").to(x.dtype)


def _on_grid(x: Tensor, grid: list[int]) -> Tensor:
    return x if list(x.shape[2:]) == grid else F.interpolate(x, grid, mode="bilinear").to(x.dtype)
