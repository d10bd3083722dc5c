"""Linear layers as convolutions. Those go to oneDNN, which uses every vendor's widest instructions."""

from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def has_onednn() -> bool:
    """Whether this is an x86 CPU, and torch was built with oneDNN."""
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def pays(x: Tensor) -> bool:
    return x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu") and x.numel() >= 2**15


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int = 1) -> Tensor:
    rows = x.reshape(-1, groups * weight.shape[1])
    # Grouped weights get their gradient fastest with an image for each row of tokens.
    product = partial(_product, rows, weight, bias, groups, 1 if groups == 1 else len(rows) // x.shape[-3])
    learns = groups == 1 and torch.is_grad_enabled() and weight.requires_grad and not torch.jit.is_tracing()
    y = _Filled.apply(_Blank.apply(rows, weight, bias), product) if learns else product()
    return y.view(*x.shape[:-1], -1)


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """[N, O] and [N, I] to [O, I]."""
    images = gcd(len(x), 16) if len(x) > 2 * x.shape[1] else 1  # many rows go faster in parts
    like = x.new_empty(grad.shape[1], x.shape[1])
    return _backward(as_pixels(grad, images), as_pixels(x, images), like, wanted=1).flatten(1)


def as_pixels(rows: Tensor, images: int = 1) -> Tensor:
    return rows.reshape(images, 1, -1, rows.shape[1]).permute(0, 3, 1, 2)


def as_rows(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 2, 3, 1).flatten(0, 2)


class _Blank(torch.autograd.Function):
    """A product's gradients, each by itself. oneDNN takes longer over them together, most of all the bias's.

    The values come afterwards, since `recompute` stops as soon as the last operands have been saved.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x.as_strided((len(x), len(weight)), (0, 0))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_input, _, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        grad_input = as_rows(_backward(as_pixels(grad), as_pixels(x), weight, 0)) if for_input else None
        return grad_input, weight_gradient(grad, x), grad.sum(0) if for_bias else None


class _Filled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, blank: Tensor, values: Callable[[], Tensor]) -> Tensor:
        return values().detach()  # a view could not be overwritten

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, images: int) -> Tensor:
    return as_rows(F.conv2d(as_pixels(x, images), weight[:, :, None, None], bias, 1, 0, _dilation(), groups))


def _backward(grad: Tensor, x: Tensor, weight: Tensor, wanted: int) -> Tensor:
    """The gradient of the input (0) or of the weight (1)."""
    settings = None, [1, 1], [0, 0], _dilation(), False, [0, 0], 1, [wanted == 0, wanted == 1, False]
    return torch.ops.aten.convolution_backward(grad, x, weight[:, :, None, None], *settings)[wanted]


def _dilation() -> tuple[int, int]:
    """On one thread torch keeps a 1x1 kernel from oneDNN unless it is dilated, which changes nothing else."""
    return (2 if torch.get_num_threads() == 1 else 1), 1
