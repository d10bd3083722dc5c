"""Layers that run several paths at once, each with its own weights, on tokens [..., paths, width]."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.ops.linear import grouped_linear


class PathLinear(nn.Linear):
    """One Linear per path, stacked along the outputs."""

    def __init__(self, paths: int, width: int, out_width: int) -> None:
        super().__init__(width, paths * out_width)

    def forward(self, x: Tensor) -> Tensor:
        return grouped_linear(x, self.weight, self.bias)


class PathNorm(nn.LayerNorm):
    """One LayerNorm per path."""

    def __init__(self, paths: int, width: int, eps: float) -> None:
        super().__init__(paths * width, eps)

    def forward(self, x: Tensor) -> Tensor:
        shape = x.shape[-2:]
        normalised = F.layer_norm(x, shape[1:], eps=self.eps)
        return torch.addcmul(self.bias.view(shape), normalised, self.weight.view(shape))
