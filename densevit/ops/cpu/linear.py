"""Linear layers as convolutions. Those go to oneDNN, which uses every vendor's widest instructions."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def pays(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and x.numel() >= 2**15


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1) -> Tensor:
    rows = x.reshape(-1, groups * weight.shape[1])
    if torch.is_grad_enabled() and weight.requires_grad and not torch.jit.is_tracing():
        y = _Filled.apply(
            _Blank.apply(rows, weight, bias, groups), partial(_product, rows, weight, bias, groups)
        )
    else:
        y = _product(rows, weight, bias, groups)
    return y.view(*x.shape[:-1], -1)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """[N, O] and [N, I] to [O, I]."""
    images = gcd(len(x), 16) if len(x) > 2 * x.shape[1] else 1  # many rows go faster in parts
    like = x.new_empty(grad.shape[1], x.shape[1])
    return _backward(as_pixels(grad, images), as_pixels(x, images), like, 1, wanted=1).flatten(1)


class _Blank(torch.autograd.Function):
    """A product's gradients. oneDNN's own, of a bias and of grouped weights, take up to three times as long.

    The values come afterwards, since `recompute` stops as soon as the last operands have been saved.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.groups = groups
        return x.new_empty_strided((len(x), len(weight)), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_input, _, for_bias, _), groups = ctx.saved_tensors, ctx.needs_input_grad, ctx.groups
        grad = grad.contiguous()
        if groups == 1:
            grad_weight = weight_gradient(grad, x)
        else:
            left, right = (each.unflatten(1, (groups, -1)).transpose(0, 1) for each in (grad, x))
            grad_weight = left.mT.bmm(right).flatten(0, 1)
        grad_input = (
            as_rows(_backward(as_pixels(grad), as_pixels(x), weight, groups, 0)) if for_input else None
        )
        return grad_input, grad_weight, grad.sum(0) if for_bias else None, None


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blank: Tensor, values: Callable[[], Tensor]) -> Tensor:
        return values().detach()  # a view could not be overwritten

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    return as_rows(
        F.conv2d(as_pixels(x), weight[:, :, None, None], bias, dilation=_dilation(), groups=groups)
    )


def _backward(grad: Tensor, x: Tensor, weight: Tensor, groups: int, wanted: int) -> Tensor:
    """The gradient of the input (0) or of the weight (1)."""
    settings = None, [1, 1], [0, 0], _dilation(), False, [0, 0], groups, [wanted == 0, wanted == 1, False]
    return torch.ops.aten.convolution_backward(grad, x, weight[:, :, None, None], *settings)[wanted]


def _dilation() -> tuple[int, int]:
    """On one thread torch keeps a 1x1 kernel from oneDNN unless it is dilated, which changes nothing else."""
    return (2 if torch.get_num_threads() == 1 else 1), 1


def as_pixels(rows: Tensor, images: int = 1) -> Tensor:
    return rows.reshape(images, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)


def as_rows(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 2, 3, 1).flatten(0, 2)
