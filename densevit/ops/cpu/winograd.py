"""A 3x3 convolution that, on a CPU, takes half the multiplications.

It is Winograd's F(4, 3) along the height (Lavin and Gray, arXiv 1509.09308): four output rows come from six
1x3 convolutions of mixed rows in place of twelve. GPUs keep cuDNN, as mixing rows is too lossy in bf16.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

# The paper's B^T, G and A^T.
MIX_INPUTS = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
MIX_KERNEL = [
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
]
MIX_OUTPUTS = [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]]

# Below these, mixing the rows or the kernel costs more than it saves.
LEAST_CHANNELS, LEAST_PIXELS = 256, 2048
BAND_PIXELS = 4096


def pays(x: Tensor, weight: Tensor) -> bool:
    precise = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return precise and min(weight.shape[:2]) >= LEAST_CHANNELS and x.shape[2] * x.shape[3] >= LEAST_PIXELS


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _Winograd.apply(x.permute(0, 2, 3, 1), weight)
    return (y if bias is None else y + bias).permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (for_input, for_weight) = ctx.saved_tensors, ctx.needs_input_grad
        grad_weight = _weight_gradient(x, grad) if for_weight else None
        return _convolve(grad, weight.flip(2, 3).transpose(0, 1)) if for_input else None, grad_weight


def _convolve(x: Tensor, weight: Tensor) -> Tensor:
    """[B, H, W, I] to [B, H, W, O]."""
    outputs, inputs = weight.shape[:2]
    kernels = x.new_tensor(MIX_KERNEL) @ weight.permute(2, 0, 3, 1).reshape(3, -1)
    kernels = kernels.view(6, outputs, 1, 3, inputs).permute(0, 1, 4, 2, 3)
    result = x.new_empty(*x.shape[:3], outputs)
    for image, rows in _bands(x, BAND_PIXELS):
        result[image, rows] = _convolve_band(x[image], rows, kernels)[: rows.stop - rows.start]
    return result


def _convolve_band(image: Tensor, rows: slice, kernels: Tensor) -> Tensor:
    mixed = _mixed(image, rows, image.new_tensor(MIX_INPUTS))
    groups, width = mixed.shape[3:]
    products = image.new_empty(groups, 6, width, kernels.shape[1])
    for index, kernel in enumerate(kernels):
        products[:, index] = F.conv2d(mixed[index], kernel, padding=(0, 1))[0].permute(1, 2, 0)
    del mixed
    return (
        image.new_tensor(MIX_OUTPUTS)
        .expand(groups, 4, 6)
        .bmm(products.flatten(2))
        .view(4 * groups, width, -1)
    )


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    outputs, inputs = grad.shape[3], x.shape[3]
    totals = x.new_zeros(6, outputs, 1, 3, inputs)
    for image, rows in _bands(x, 2 * BAND_PIXELS):
        mixed = _mixed(x[image], rows, x.new_tensor(MIX_INPUTS))
        grads = _mixed(grad[image], rows, x.new_tensor(MIX_OUTPUTS).T)
        for total, *pair in zip(totals.permute(0, 1, 4, 2, 3), grads, mixed, strict=True):
            settings = None, [1, 1], [0, 1], [1, 1], False, [0, 0], 1, [False, True, False]
            total += torch.ops.aten.convolution_backward(*pair, total, *settings)[1]
    return (x.new_tensor(MIX_KERNEL).T @ totals.view(6, -1)).view(3, outputs, 3, inputs).permute(1, 3, 0, 2)


def _bands(x: Tensor, pixels: int) -> Iterator[tuple[int, slice]]:
    """Each image in bands of about that many pixels, which bounds the temporaries."""
    batch, height, width, _ = x.shape
    step = 4 * max(round(pixels / width / 4), 2)
    for image in range(batch):
        yield from ((image, slice(top, min(top + step, height))) for top in range(0, height, step))


def _mixed(image: Tensor, rows: slice, matrix: Tensor) -> Tensor:
    """Six mixtures [1, C, n, W] of each four of `rows`, with their two neighbours if `matrix` reads six."""
    (height, width, channels), span = image.shape, matrix.shape[1]
    groups = -(-(rows.stop - rows.start) // 4)
    top = rows.start - (span - 4) // 2
    bottom = top + 4 * (groups - 1) + span
    band = image[max(top, 0) : bottom].flatten(1)
    if top < 0 or bottom > height:
        band = F.pad(band, (0, 0, max(-top, 0), max(bottom - height, 0)))
    mixed = image.new_empty(6, groups, width * channels)
    torch.bmm(matrix.expand(groups, 6, span), band.unfold(0, span, 4).mT, out=mixed.transpose(0, 1))
    return mixed.view(6, 1, groups, width, channels).permute(0, 1, 4, 2, 3)
