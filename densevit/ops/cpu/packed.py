"""Convolutions for prediction, with weights kept in oneDNN's layout, and the sum and ReLU that follow."""

from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from torch import Tensor

from densevit.ops import backend
from densevit.ops.cpu import winograd
from densevit.ops.cpu.linear import as_pixels, as_rows, has_onednn
from densevit.ops.cpu.winograd import LEAST_CHANNELS

LEAST_PIXELS = 256  # with fewer, reading Winograd's larger weights costs more than they save


def suits(x: Tensor) -> bool:
    """Whether this is prediction on an x86 CPU that has the instructions for the type."""
    if not backend.is_eager_cpu(x) or torch.is_grad_enabled() or x.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu") == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return has_onednn()


class Convolution:
    """On channels-last maps of the weight's type. `settings` are the padding, stride and dilation."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, *settings: Sequence[int], groups: int = 1
    ) -> None:
        self.weight, self.bias, self.settings = weight, bias, (*settings, groups)

    def packed_for(self, shape: Sequence[int]) -> Self:
        """oneDNN's layout depends on the input's shape, and at any other is far slower than none."""
        self.weight = torch.ops.mkldnn._reorder_convolution_weight(
            self.weight.contiguous(), *self.settings, shape
        )
        return self

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        arguments = self.weight, self.bias, *self.settings
        return torch.ops.mkldnn._convolution_pointwise(x, *arguments, activation, [], "")

    def add_relu_(self, total: Tensor, x: Tensor) -> Tensor:
        """Overwrites `total` with ReLU(total + convolution(x))."""
        arguments = self.weight, self.bias, *self.settings
        return torch.ops.mkldnn._convolution_pointwise_.binary(
            total, x, *arguments, "add", None, "relu", [], None
        )


class Winograd:
    """A 3x3 convolution that keeps the size, with its kernels mixed once."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        settings, self.outputs = ((0, 0), (1, 1), (1, 1)), len(weight)
        self.rows = [
            Convolution(kernels[:, :, None, None], biases, *settings, groups=6)
            for kernels, biases in winograd.kernels(weight, bias)
        ]

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        products = (partial(self._product, row) for row in self.rows)
        y = winograd.convolve(x.permute(0, 2, 3, 1), slice(0, x.shape[2]), products, self.outputs)
        return (y.relu() if activation == "relu" else y.contiguous()).permute(0, 3, 1, 2)

    @staticmethod
    def _product(row: Convolution, points: Tensor) -> Tensor:
        pixels = as_pixels(points.flatten(1))
        return as_rows((row if row.weight.is_mkldnn else row.packed_for(pixels.shape))(pixels))


def pack(
    weight: Tensor, bias: Tensor, shape: Sequence[int], *settings: Sequence[int]
) -> Convolution | Winograd:
    """The fastest form for inputs of one shape."""
    keeps_size = weight.shape[2:] == (3, 3) and all(tuple(pair) == (1, 1) for pair in settings)
    is_large = min(weight.shape[:2]) >= LEAST_CHANNELS and shape[0] * shape[2] * shape[3] >= LEAST_PIXELS
    if keeps_size and is_large and weight.dtype == torch.float32:
        return Winograd(weight, bias)
    return Convolution(weight, bias, *settings).packed_for(shape)
