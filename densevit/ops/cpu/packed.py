"""Convolutions for prediction, with weights kept in oneDNN's layout, and the sum and ReLU that follow."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.cpu.winograd import LEAST_CHANNELS, MIX_INPUTS, MIX_KERNEL, MIX_OUTPUTS

LEAST_PIXELS = 256  # with fewer, reading Winograd's larger weights costs more than they save


def suits(x: Tensor) -> bool:
    """Whether this is prediction on an x86 CPU that has the instructions for the type."""
    if not backend.is_eager_cpu(x) or torch.is_grad_enabled() or x.dtype != torch.float32:
        return False
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu") == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


class Convolution:
    """On channels-last maps of the weight's type. `settings` are the padding, stride and dilation."""

    def __init__(self, weight: Tensor, bias: Tensor, *settings: Sequence[int], groups: int = 1) -> None:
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
    """A 3x3 convolution that keeps the size, by F(4, 3) along both axes: a quarter of the multiplications."""

    def __init__(self, weight: Tensor, bias: Tensor, shape: Sequence[int]) -> None:
        mix = weight.new_tensor(MIX_KERNEL)
        kernels = (torch.kron(mix, mix) @ weight.reshape(-1, 9).T).view(-1, weight.shape[1], 1, 1)
        biases = bias.new_zeros(6, 6, len(bias))
        biases[1, 1] = bias  # every output takes this point's product once
        self.products = Convolution(kernels, biases.flatten(), (0, 0), (1, 1), (1, 1), groups=36)
        self.products.packed_for([shape[0], 36 * shape[1], *((side + 3) // 4 for side in shape[2:])])

    def __call__(self, x: Tensor, activation: str = "none") -> Tensor:
        batch, channels, height, width = x.shape
        padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % 4, 1, 1 + -height % 4))
        tiles = padded.unfold(1, 6, 4).unfold(2, 6, 4).movedim(3, 5)
        grid = tiles.shape[:3]
        mixed = _mixed(tiles, MIX_INPUTS).view(*grid, 36 * channels)
        products = self.products(mixed.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        tiles = _mixed(products.unflatten(3, (6, 6, -1)), MIX_OUTPUTS).view(*grid, 4, 4, -1)
        y = tiles.transpose(2, 3).reshape(batch, 4 * grid[1], 4 * grid[2], -1)[:, :height, :width]
        return (y.relu() if activation == "relu" else y.contiguous()).permute(0, 3, 1, 2)


def pack(
    weight: Tensor, bias: Tensor, shape: Sequence[int], *settings: Sequence[int]
) -> Convolution | Winograd:
    """The fastest form for inputs of one shape."""
    keeps_size = weight.shape[2:] == (3, 3) and all(tuple(pair) == (1, 1) for pair in settings)
    is_large = min(weight.shape[:2]) >= LEAST_CHANNELS and shape[0] * shape[2] * shape[3] >= LEAST_PIXELS
    if keeps_size and is_large and weight.dtype == torch.float32:
        return Winograd(weight, bias, shape)
    return Convolution(weight, bias, *settings).packed_for(shape)


def _mixed(tiles: Tensor, rows: list[list[int]]) -> Tensor:
    """A matrix along both axes of [..., 6, 6, C]."""
    matrix, channels = tiles.new_tensor(rows), tiles.shape[-1]
    for width in (6 * channels, channels):
        tiles = tiles.reshape(-1, 6, width)
        tiles = matrix.expand(len(tiles), -1, -1).bmm(tiles)
    return tiles
