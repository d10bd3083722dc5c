"""A linear layer on channels-last tokens, or several side by side."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., I] by a weight [O, I] to [..., O]."""
    if _as_convolution(x):
        return _convolve(x, weight, bias, groups=1).view(*x.shape[:-1], weight.shape[0])
    return F.linear(x, weight, bias)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[..., N, G, I] by G stacked weights [G * O, I] to [..., N, G, O]."""
    groups, width = x.shape[-2:]
    if _as_convolution(x):
        y = _convolve(x, weight, bias, groups)
    else:
        rows = x.reshape(-1, groups, width).transpose(0, 1)
        y = torch.baddbmm(bias.view(groups, 1, -1), rows, weight.view(groups, -1, width).mT).transpose(0, 1)
    return y.view(*x.shape[:-1], -1)


def _as_convolution(x: Tensor) -> bool:
    """On a CPU, convolutions go to oneDNN, which uses every vendor's widest instructions; MKL does not."""
    return backend.is_eager_cpu(x) and x.dtype == torch.float32 and x.numel() >= 2**15


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    # The shapes with the fastest weight gradients: one long row, or for groups an image per row of tokens.
    shape = (1, 1, -1) if groups == 1 else (-1, 1, x.shape[-3])
    pixels = x.reshape(*shape, groups * weight.shape[1]).permute(0, 3, 1, 2)
    return F.conv2d(pixels, weight[:, :, None, None], bias, groups=groups).permute(0, 2, 3, 1)
