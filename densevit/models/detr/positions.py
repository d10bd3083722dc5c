"""Padding masks and position encodings. A mask is (batch, rows, columns) and true on padding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from densevit.errors import UserError


def padding_mask(sizes: Tensor, padded: Sequence[int], grid: Sequence[int]) -> Tensor:
    """The mask of images of these (height, width) `sizes` in a batch of size `padded`, on a coarser `grid`.

    It equals the nearest-neighbour resizing of the full mask, which is never built.
    """
    rows, columns = (
        torch.arange(cells, device=sizes.device, dtype=torch.float32) * (pixels / cells) >= size[:, None]
        for size, pixels, cells in zip(sizes.unbind(1), padded, grid, strict=True)
    )
    return rows[:, :, None] | columns[:, None, :]


class SinePositions(nn.Module):
    """Sines and cosines of y, then of x, each running to 2 pi across the unpadded image."""

    compiled_methods = ("forward",)

    def __init__(self, width: int, temperature: float = 10000.0) -> None:
        super().__init__()
        self.width = width
        self.temperature = temperature

    def forward(self, valid: Tensor) -> Tensor:
        """From 1 on the image and 0 on padding, to (batch, rows, columns, width) of the same type."""
        y, x = valid.cumsum(1), valid.cumsum(2)
        angles = torch.stack([y / (y[:, -1:] + 1e-6), x / (x[:, :, -1:] + 1e-6)], dim=-1) * (2 * math.pi)
        steps = self.width // 4
        periods = self.temperature ** (torch.arange(steps, device=valid.device, dtype=valid.dtype) / steps)
        angles = angles[..., None] / periods
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(3)


class LearnedPositions(nn.Module):
    """A learned vector for the column, then one for the row."""

    def __init__(self, width: int, cells: int) -> None:
        super().__init__()
        self.columns = nn.Parameter(torch.rand(cells, width // 2))
        self.rows = nn.Parameter(torch.rand(cells, width // 2))

    def forward(self, valid: Tensor) -> Tensor:
        """Returns (1, rows, columns, width)."""
        _, rows, columns = valid.shape
        if rows > len(self.rows) or columns > len(self.columns):
            raise UserError(
                f"A feature map of {rows}x{columns} cells exceeds the {len(self.rows)} learned positions. "
                "Use smaller images, or raise the transformer's learned_cells."
            )
        both = torch.broadcast_tensors(self.columns[None, :columns], self.rows[:rows, None])
        return torch.cat(both, dim=-1)[None]
