"""A depthwise convolution and GELU in one pass. The backward pass convolves again."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.depthwise import Maps, convolve, input_gradient, taps_gradient, taps_of


def depthwise_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _DepthwiseGelu.apply(x[None].contiguous(), taps_of(weight, bias)).squeeze(0)


class _DepthwiseGelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(x, taps)
        result = torch.empty_like(x)
        convolve(Maps(x), taps, Maps(result), "gelu")
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, taps = ctx.saved_tensors
        inner, grad_x = torch.empty_like(x), torch.empty_like(x)
        convolve(Maps(x), taps, Maps(inner), "slope", grad.contiguous())
        input_gradient(Maps(inner), taps, Maps(grad_x))
        return grad_x, taps_gradient(Maps(x), taps, inner)
