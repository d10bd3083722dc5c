"""Convolutions and position tables on channels-last tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.ops import backend


class PatchEmbedding(nn.Module):
    """A strided convolution, then LayerNorm, from and to B x H x W x C.

    With `pad`, zeros complete the last row and column of patches. Without it they are dropped, unless
    they are the only ones.
    """

    compiled_methods = ("forward",)

    def __init__(
        self, channels: int, width: int, kernel: int, stride: int, eps: float = 1e-5, pad: bool = False
    ) -> None:
        super().__init__()
        self.stride = stride
        self.pad = pad
        self.overlap = kernel > stride
        self.proj = nn.Conv2d(channels, width, kernel, stride, kernel // 2 if self.overlap else 0)
        self.norm = nn.LayerNorm(width, eps)

    def forward(self, x: Tensor) -> Tensor:
        if not self.overlap:
            x = (pad_to_multiple if self.pad else pad_to_at_least)(x, self.stride)
        return self.norm(on_tokens(self.proj, x.contiguous()))


def on_tokens(layer: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies an NCHW layer to B x H x W x C tokens, without copying them."""
    return layer(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def pad_to_multiple(x: Tensor, size: int) -> Tensor:
    """Adds zeros below and to the right of B x H x W x C tokens."""
    below, right = ((side + size - 1) // size * size - side for side in x.shape[1:3])
    # While tracing, a branch on the size would tie the graph to it.
    traced = torch.compiler.is_compiling() or backend.is_exporting()
    return F.pad(x, (0, 0, 0, right, 0, below)) if traced or below or right else x


def pad_to_at_least(x: Tensor, size: int) -> Tensor:
    """Adds zeros below and to the right of B x H x W x C tokens that do not fill one patch."""
    if not backend.is_plain() and x.shape[1] >= size and x.shape[2] >= size:
        return x
    below, right = ((size - side + abs(size - side)) // 2 for side in x.shape[1:3])  # a max that is traced
    return F.pad(x, (0, 0, 0, right, 0, below))


def add_table(x: Tensor, table: Tensor, mode: str) -> Tensor:
    """Adds a position table, 1 x h x w x C or a square one as 1 x n² x C, resized to B x H x W x C tokens."""
    if table.ndim == 3:
        table = table.unflatten(1, (math.isqrt(table.shape[1]), -1))
    return x + on_tokens(
        lambda grid: F.interpolate(grid, x.shape[1:3], mode=mode, align_corners=False), table
    )
