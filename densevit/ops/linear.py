"""A linear layer on channels-last tokens, or several side by side."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.casting import autocast_input
from densevit.ops.cpu import linear as cpu

ALIGNMENT = 8  # tensor cores want rows of a multiple of this
MEMORY_BOUND_WIDTH = 256  # with fewer inputs, a GPU has arithmetic to spare


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[..., I] by a weight [O, I] to [..., O]."""
    if backend.is_eager_cpu(x) and cpu.pays(x):
        return cpu.linear(x, weight, bias)
    fused_training = x.is_cuda and torch.compiler.is_compiling() and torch.is_grad_enabled()
    if fused_training and bias is not None and weight.shape[1] < min(len(weight), MEMORY_BOUND_WIDTH):
        return F.linear(*_with_bias_as_input(*map(autocast_input, (x, weight, bias))))
    return F.linear(x, weight, bias)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[..., N, G, I] by G stacked weights [G * O, I] to [..., N, G, O]."""
    groups, width = x.shape[-2:]
    if backend.is_eager_cpu(x) and cpu.pays(x):
        return cpu.linear(x, weight, bias, groups)
    weight, bias = weight.view(groups, -1, width), bias.view(groups, -1)
    if backend.is_plain():
        return torch.einsum("...gi,goi->...go", x, weight) + bias
    x, weight, bias = map(autocast_input, (x, weight, bias))
    rows, shape = x.reshape(-1, groups, width), (*x.shape[:-1], -1)
    if weight.shape[1] <= width:
        return _GroupedProduct.apply(rows, weight).view(shape) + bias
    return _GroupedProduct.apply(*_with_bias_as_input(rows, weight, bias)).view(shape)


def _with_bias_as_input(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Adds ones to `x` and the bias to `weight`, so that the bias and its gradient come with the products.

    Where the output is wider than the input, that moves less memory than adding and summing it apart.
    """
    x = torch.cat([x, x.new_ones(*x.shape[:-1], ALIGNMENT)], -1)
    return x, torch.cat([weight, F.pad(bias[..., None], (0, ALIGNMENT - 1))], -1)


class _GroupedProduct(torch.autograd.Function):
    """[N, G, I] by [G, O, I] to [N, G, O]."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return rows.transpose(0, 1).bmm(weight.mT).transpose(0, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = ctx.saved_tensors
        # Few outputs and a long inner axis would idle most of a GPU, unless cuBLAS splits that axis. It does
        # so most readily for single products.
        by_group = [part.T @ row for part, row in zip(grad.unbind(1), rows.unbind(1), strict=True)]
        return grad.transpose(0, 1).bmm(weight).transpose(0, 1), torch.stack(by_group)
