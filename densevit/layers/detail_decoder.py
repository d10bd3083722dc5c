"""A light decoder that joins what a backbone knows to the detail that only the image still has."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

STRIDES = (8, 4, 2)  # of its levels
GRID = 16  # the stride at which it reads the backbone


def conv_block(channels: int, width: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(channels, width, kernel, stride, (kernel - 1) // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(width), nn.ReLU(inplace=True))


class DetailDecoder(nn.Module):
    """Mixes the backbone's maps, and enlarges them to strides 8, 4 and 2, adding a small CNN's at each.

    Args:
        in_channels: Those of the backbone's maps, which may have any strides.
        bands: Those of the image, whose sides are multiples of 16.
        widths: Those of the levels.
        levels: How many of them to return, coarsest first.
    """

    compiled_methods = ("forward",)

    def __init__(self, in_channels: Sequence[int], bands: int, widths: Sequence[int], levels: int) -> None:
        super().__init__()
        top = widths[0]
        self.mix = nn.Sequential(
            conv_block(sum(in_channels), 2 * top, 1), nn.Conv2d(2 * top, 4 * top, 1), nn.PixelShuffle(2)
        )
        # An even kernel keeps each cell's centre where bilinear resizing expects it.
        rising = zip((bands, *widths[:0:-1]), widths[::-1], strict=True)
        self.stem = nn.ModuleList(conv_block(before, width, 4, 2) for before, width in rising)
        self.narrow = nn.ModuleList(nn.Conv2d(widths[n - 1], widths[n], 1) for n in range(1, levels))
        self.fuse = nn.ModuleList(conv_block(width, width) for width in widths[:levels])

    def forward(self, images: Tensor, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        details = [images.contiguous(memory_format=torch.channels_last)]
        for block in self.stem:
            details.append(block(details[-1]))
        grid = [side // GRID for side in images.shape[2:]]
        tokens = torch.cat([_on_grid(each, grid) for each in maps], dim=1)
        x = self.mix(tokens.contiguous(memory_format=torch.channels_last))
        levels = [self.fuse[0](details.pop() + x)]
        for narrow, fuse in zip(self.narrow, self.fuse[1:], strict=True):
            x = narrow(levels[-1])
            x = F.interpolate(x, scale_factor=2.0, mode="bilinear").to(x.dtype)
            levels.append(fuse(details.pop() + x))
        return tuple(levels)


def _on_grid(x: Tensor, grid: list[int]) -> Tensor:
    return x if list(x.shape[2:]) == grid else F.interpolate(x, grid, mode="bilinear").to(x.dtype)
