"""Linear layers as convolutions. Those go to oneDNN, which uses every vendor's widest instructions."""

import torch
from torch import Tensor
from torch.nn import functional as F


def pays(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and x.numel() >= 2**15


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1) -> Tensor:
    # The shapes with the fastest weight gradients: one long row, or for groups an image per row of tokens.
    shape = (1, 1, -1) if groups == 1 else (-1, 1, x.shape[-3])
    pixels = x.reshape(*shape, groups * weight.shape[1]).permute(0, 3, 1, 2)
    # On one thread torch keeps a 1x1 kernel from oneDNN unless it is dilated, which changes nothing else.
    dilation = (2, 1) if torch.get_num_threads() == 1 else 1
    y = F.conv2d(pixels, weight[:, :, None, None], bias, dilation=dilation, groups=groups)
    return y.permute(0, 2, 3, 1).view(*x.shape[:-1], -1)
