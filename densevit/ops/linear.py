"""A linear layer on channels-last tokens, or several side by side."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.cpu import linear as cpu


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., I] by a weight [O, I] to [..., O]."""
    if backend.is_eager_cpu(x) and cpu.pays(x):
        return cpu.linear(x, weight, bias)
    return F.linear(x, weight, bias)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[..., N, G, I] by G stacked weights [G * O, I] to [..., N, G, O]."""
    groups, width = x.shape[-2:]
    if backend.is_eager_cpu(x) and cpu.pays(x):
        return cpu.linear(x, weight, bias, groups)
    rows = x.reshape(-1, groups, width).transpose(0, 1)
    y = torch.bmm(rows, weight.view(groups, -1, width).mT).transpose(0, 1).view(*x.shape[:-1], -1)
    return y + bias.view(groups, -1).to(y.dtype)  # baddbmm would copy the bias first, and this fuses
