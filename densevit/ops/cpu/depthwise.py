"""Wide depthwise kernels, for which oneDNN has no fast weight gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def pays(x: Tensor, weight: Tensor) -> bool:
    return x.dtype == weight.dtype == torch.float32 and weight.shape[-1] > 3


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return F.conv2d(x, weight, bias, padding=padding, groups=weight.shape[0])


class WideKernel(torch.autograd.Function):
    """Takes the weight gradient as a forward convolution, with the output's gradient as its kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, bias, weight.shape[-1] // 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        padding = weight.shape[-1] // 2
        per_image = [_convolve(x[i : i + 1], grad[i, :, None], None, padding) for i in range(len(x))]
        grad_weight = torch.cat(per_image).sum(0).unsqueeze(1)
        return _convolve(grad, weight.flip(2, 3), None, padding), grad_weight, grad.sum((0, 2, 3))
