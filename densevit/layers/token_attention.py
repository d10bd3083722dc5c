"""Multi-head self-attention on B x N x C tokens: any class tokens, then a grid of patches."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear
from densevit.layers.positions import offset_index
from densevit.ops.attention import attention
from densevit.ops.local_attention import local_attention

Grid = tuple[int, int]


class Attention(nn.Module):
    """Every token attends to every token."""

    def __init__(self, width: int, heads: int, qkv_bias: bool = True, dropout: float = 0.0) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Linear(width, 3 * width, qkv_bias)
        self.proj = Linear(width, width)
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, x: Tensor, grid: Grid) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        return self.dropout(self.proj(self.attend(q, k, v, grid).flatten(2)))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid) -> Tensor:
        """Inputs and output are B x N x heads x d."""
        return attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


class LocalAttention(Attention):
    """Each patch attends to the window around it. There can be no class token."""

    def __init__(
        self, width: int, heads: int, qkv_bias: bool, dropout: float, window: int, masked: bool
    ) -> None:
        super().__init__(width, heads, qkv_bias, dropout)
        self.window, self.masked = window, masked

    def attend(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid) -> Tensor:
        q, k, v = (x.unflatten(1, grid) for x in (q * q.shape[-1] ** -0.5, k, v))
        return local_attention(q, k, v, self.window, masked=self.masked).flatten(1, 2)


class RelativeAttention(Attention):
    """Adds a learned vector for each offset to the keys, and if `values` to the values (arXiv 1803.02155).

    Half of the vector belongs to the offset in rows and half to that in columns, so each axis is handled
    alone and no N x N x d tensor arises. Pairs with a class token get nothing.
    """

    REACH = 8

    def __init__(self, width: int, heads: int, qkv_bias: bool, dropout: float, values: bool) -> None:
        super().__init__(width, heads, qkv_bias, dropout)
        # keys or values x rows or columns x offsets x d/2
        shape = (1 + values, 2, 2 * self.REACH + 1, width // heads // 2)
        self.relative_position = nn.Parameter(0.02 * torch.randn(shape))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, grid: Grid) -> Tensor:
        q, k, v = q.transpose(1, 2) * q.shape[-1] ** -0.5, k.transpose(1, 2), v.transpose(1, 2)
        extra = q.shape[2] - grid[0] * grid[1]
        rows, columns = (
            self.relative_position[:, axis, offset_index(grid[axis], self.REACH, q.device)] for axis in (0, 1)
        )
        first, second = q[:, :, extra:].unflatten(2, grid).chunk(2, -1)
        by_row = torch.einsum("bhyxd,yad->bhyxa", first, rows[0])
        by_column = torch.einsum("bhyxd,xad->bhyxa", second, columns[0])
        bias = F.pad(
            (by_row[..., None] + by_column[..., None, :]).flatten(4).flatten(2, 3), (extra, 0, extra, 0)
        )
        if len(self.relative_position) == 1:
            return attention(q, k, v, bias, scale=1.0).transpose(1, 2)

        weights = (q @ k.mT + bias).softmax(-1).to(v.dtype)
        among_patches = weights[:, :, extra:, extra:].unflatten(3, grid).unflatten(2, grid)
        by_row = torch.einsum("bhyxa,yad->bhyxd", among_patches.sum(5), rows[1])
        by_column = torch.einsum("bhyxa,xad->bhyxd", among_patches.sum(4), columns[1])
        offsets = F.pad(torch.cat([by_row, by_column], -1).flatten(2, 3), (0, 0, extra, 0))
        return (weights @ v + offsets).transpose(1, 2)
