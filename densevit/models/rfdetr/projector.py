"""LW-DETR's projector: YOLOv8's C2f block with LayerNorms, from the backbone's maps to one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.patches import on_tokens

BOTTLENECKS = 3


class ConvNorm(nn.Module):
    """A convolution, LayerNorm and SiLU, on B x H x W x C tokens."""

    def __init__(self, channels: int, width: int, kernel: int, eps: float) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, width, kernel, padding=kernel // 2, bias=False)
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        return F.silu(self.norm(on_tokens(self.conv, x)))


class Projector(nn.Module):
    """From NCHW maps to B x H x W x `width` tokens. Maps of other strides are resized to the middle one."""

    def __init__(self, channels: Sequence[int], strides: Sequence[int], width: int, eps: float) -> None:
        super().__init__()
        self.strides, self.middle = tuple(strides), len(strides) // 2
        self.stride = strides[self.middle]
        half = width // 2
        self.enter = ConvNorm(sum(channels), width, 1, eps)
        self.bottlenecks = nn.ModuleList(
            nn.Sequential(ConvNorm(half, half, 3, eps), ConvNorm(half, half, 3, eps))
            for _ in range(BOTTLENECKS)
        )
        self.leave = ConvNorm(width + BOTTLENECKS * half, width, 1, eps)
        self.norm = nn.LayerNorm(width, 1e-6)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        grid = maps[self.middle].shape[2:]
        maps = [
            x if stride == self.stride else F.interpolate(x, grid, mode="bilinear")
            for x, stride in zip(maps, self.strides, strict=True)
        ]
        parts = [self.enter(torch.cat([x.permute(0, 2, 3, 1) for x in maps], 3))]
        x = parts[0].chunk(2, 3)[1].contiguous()
        for bottleneck in self.bottlenecks:
            parts.append(x := bottleneck(x))
        return self.norm(self.leave(torch.cat(parts, 3)))
