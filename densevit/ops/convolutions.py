"""Convolutions with zero padding that keeps the size."""

from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.cpu import depthwise as wide
from densevit.ops.cpu import winograd


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.conv2d(x, weight, bias, padding=1)."""
    if backend.is_eager_cpu(x) and winograd.pays(x, weight):
        return winograd.conv3x3(x, weight, bias)
    return F.conv2d(x, weight, bias, padding=1)


def depthwise(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """[B, H, W, C] by odd kernels [C, 1, k, k]."""
    x = x.permute(0, 3, 1, 2)
    if backend.is_eager_cpu(x) and wide.pays(x, weight):
        return wide.WideKernel.apply(x, weight, bias).permute(0, 2, 3, 1)
    return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=len(weight)).permute(0, 2, 3, 1)


def depthwise_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """GELU of `depthwise` with 3x3 kernels."""
    if backend.uses_kernel(depthwise_gelu, x, weight, bias):
        from densevit.ops.triton import depthwise_gelu as kernel

        return kernel.depthwise_gelu(x, weight, bias)
    return F.gelu(depthwise(x, weight, bias))
