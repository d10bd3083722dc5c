"""Stand-alone self-attention (arXiv 1906.05909): layers that take the place of convolutions on NCHW maps."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import UserError, unknown_name
from densevit.layers.linear import Linear
from densevit.layers.patches import on_tokens, pad_to_multiple
from densevit.layers.positions import join_axes, sincos
from densevit.layers.window_partition import join_windows, split_windows
from densevit.ops.attention import attention
from densevit.ops.local_attention import local_attention

POSITIONS = ("relative", "absolute", "none")


class SASA(nn.Module):
    """Local attention with no output projection. A stride averages the result over stride x stride cells.

    Args:
        position: "relative" vectors added to the keys, "absolute" sinusoids added to the input of the
            queries and keys, or "none".
        keys: Without them the logits are the relative term alone.
        scaled: Divides the logits by the root of the head's width, which the paper does not.
        masked: Leaves out places beyond the border. Otherwise their keys and values are zero.
    """

    compiled_methods = ("forward",)

    def __init__(
        self,
        channels: int,
        width: int,
        stride: int = 1,
        window: int = 7,
        heads: int = 8,
        position: str = "relative",
        keys: bool = True,
        scaled: bool = False,
        masked: bool = True,
    ) -> None:
        super().__init__()
        if position not in POSITIONS:
            raise unknown_name("position", position, POSITIONS)
        if window < 1 or window % 2 == 0:
            raise UserError(f"window={window} must be odd and positive, so that it has a centre.")
        if width % (2 * heads):
            raise UserError(f"A width of {width} does not give {heads} heads an even width each.")
        if not keys and position != "relative":
            raise UserError("Without keys the logits come from the relative term: use position='relative'.")
        self.stride, self.window, self.heads = stride, window, heads
        self.absolute, self.scaled, self.masked = position == "absolute", scaled, masked
        self.query = Linear(channels, width, bias=False)
        self.key = Linear(channels, width, bias=False) if keys else None
        self.value = Linear(channels, width, bias=False)
        for weight in self.parameters():
            nn.init.normal_(weight, std=channels**-0.5)
        size = width // heads
        tables = size**-0.5 * torch.randn(2, heads, window, size // 2)  # for rows, and for columns
        self.relative_position = nn.Parameter(tables) if position == "relative" else None

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1)
        placed = x + sincos(x) if self.absolute else x
        q, v = self.query(placed), self.value(x)
        k = torch.zeros_like(q) if self.key is None else self.key(placed)
        q, k, v = (part.unflatten(3, (self.heads, -1)) for part in (q, k, v))
        if self.scaled:
            q = q * q.shape[-1] ** -0.5
        relative = None if self.relative_position is None else join_axes(*self.relative_position.unbind())
        out = local_attention(q, k, v, self.window, relative, self.masked).flatten(3).permute(0, 3, 1, 2)
        return out if self.stride == 1 else F.avg_pool2d(out, self.stride, ceil_mode=True)


class SpatialValues(nn.Module):
    """Each place in a block has its own mixture of a few value matrices. Maps B x places x C blocks."""

    def __init__(self, channels: int, width: int, side: int, matrices: int = 4, embedding: int = 64) -> None:
        super().__init__()
        self.weight = nn.Parameter(channels**-0.5 * torch.randn(matrices, width, channels))
        self.relative_position = nn.Parameter(torch.randn(2, side, embedding))  # for rows, and for columns
        self.mixture = nn.Parameter(embedding**-0.5 * torch.randn(matrices, embedding))

    def forward(self, blocks: Tensor) -> Tensor:
        rows, columns = self.relative_position.unbind()
        shares = ((rows[:, None] + columns).flatten(0, 1) @ self.mixture.T).softmax(-1)
        return torch.einsum("bpi,poi->bpo", blocks, torch.einsum("pm,moi->poi", shares, self.weight))


class BlockAttention(nn.Module):
    """The stem's attention, inside each 4x4 block of an image. `values` is "spatial", "plain" or "conv"."""

    SIDE, HEADS = 4, 4

    def __init__(self, channels: int, width: int, values: str) -> None:
        super().__init__()
        self.query = Linear(channels, width, bias=False)
        self.key = Linear(channels, width, bias=False)
        self.value: nn.Module
        if values == "spatial":
            self.value = SpatialValues(channels, width, self.SIDE)
        elif values == "conv":
            self.value = nn.Conv2d(channels, width, 3, padding=1, bias=False)
        else:
            self.value = Linear(channels, width, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        pixels = pad_to_multiple(images.permute(0, 2, 3, 1), self.SIDE)
        blocks = split_windows(pixels, self.SIDE)
        if isinstance(self.value, nn.Conv2d):
            values = split_windows(on_tokens(self.value, pixels), self.SIDE)
        else:
            values = self.value(blocks)
        q, k, v = (
            x.unflatten(2, (self.HEADS, -1)).transpose(1, 2)
            for x in (self.query(blocks), self.key(blocks), values)
        )
        out = attention(q, k, v, scale=1.0).transpose(1, 2).flatten(2)
        return join_windows(out, self.SIDE, *pixels.shape[1:3]).permute(0, 3, 1, 2)
