"""Residual branches, and the transformer block made of two."""

from typing import Any

import torch
from torch import Tensor, nn

from densevit.errors import UserError

MOST_BLOCKS = 10_000


def drop_path_rates(rate: float, depths: list[int] | tuple[int, ...]) -> list[list[float]]:
    """Each stage's rates, rising linearly from 0 to `rate` over all blocks."""
    if sum(depths) > MOST_BLOCKS:
        raise UserError(f"A backbone has at most {MOST_BLOCKS:,} blocks, not {sum(depths):,}. Check `arch`.")
    steps = max(sum(depths) - 1, 1)
    return [
        [rate * (sum(depths[:stage]) + block) / steps for block in range(depth)]
        for stage, depth in enumerate(depths)
    ]


def add_branch(
    x: Tensor, branch: Tensor, drop_rate: float | Tensor, sample_axes: tuple[int, ...] = (0,)
) -> Tensor:
    """x + branch, with the branch dropped per sample. Each index of `sample_axes` draws its own lot."""
    if not isinstance(drop_rate, Tensor) and drop_rate == 0:
        return x + branch
    shape = [size if axis in sample_axes else 1 for axis, size in enumerate(x.shape)]
    scale = (torch.rand(shape, device=x.device) >= drop_rate) / (1 - drop_rate)
    return torch.addcmul(x, branch, scale.to(x.dtype))


class Residual(nn.Module):
    """x + DropPath(branch(norm(x), ...)). `kind` is "attention", "mlp" or "conv".

    `scale` is LayerScale: a learned factor for each channel of the branch.
    """

    def __init__(
        self,
        kind: str,
        norm: nn.Module,
        branch: nn.Module,
        drop_path: float = 0.0,
        sample_axes: tuple[int, ...] = (0,),
        scale: nn.Parameter | None = None,
    ) -> None:
        super().__init__()
        self.kind = kind
        self.norm = norm
        self.branch = branch
        self.drop_path: float | Tensor = drop_path
        self.sample_axes = sample_axes
        self.scale = scale

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        rate = self.drop_path if self.training else 0.0
        branch = self.branch(self.norm(x), *context)
        return add_branch(x, branch if self.scale is None else branch * self.scale, rate, self.sample_axes)


class TransformerBlock(nn.Module):
    """Pre-norm attention, then a pre-norm MLP, on channels-last tokens. `context` goes to the attention."""

    def __init__(
        self,
        width: int,
        attention: nn.Module,
        mlp: nn.Module,
        drop_path: float = 0.0,
        eps: float = 1e-6,
        layer_scale: bool = False,
    ) -> None:
        super().__init__()
        first, second = (nn.Parameter(torch.ones(width)) if layer_scale else None for _ in range(2))
        self.attention = Residual("attention", nn.LayerNorm(width, eps), attention, drop_path, scale=first)
        self.mlp = Residual("mlp", nn.LayerNorm(width, eps), mlp, drop_path, scale=second)

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        return self.mlp(self.attention(x, *context))
