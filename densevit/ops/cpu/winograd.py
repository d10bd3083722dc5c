"""A 3x3 convolution that, on a CPU, takes a quarter of the multiplications.

It is Winograd's F(4x4, 3x3) (Lavin and Gray, arXiv 1509.09308): a tile of 6x6 pixels is mixed into 36 points,
each has one product with a mixed kernel, and those are mixed into 4x4 outputs. GPUs keep cuDNN, as the mixing
is too lossy in bf16. Maps here have their channels last.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from densevit.ops.cpu.linear import linear, weight_gradient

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
_MIX_GRADIENTS = [list(column) for column in zip(*MIX_OUTPUTS, strict=True)]

# Below these, mixing the tiles or the kernel costs more than it saves.
LEAST_CHANNELS, LEAST_PIXELS = 128, 2048
BAND_ELEMENTS = 2**23  # of a map, which bounds the temporaries

Product = Callable[[Tensor], Tensor]  # one row of the tiles' points, [N, 6, I] to [N, 6 * O]


def pays(x: Tensor, weight: Tensor) -> bool:
    precise = x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not precise or torch.jit.is_tracing():  # a trace would keep this size's tiles
        return False
    return min(weight.shape[:2]) >= LEAST_CHANNELS and x[:1, 0].numel() >= LEAST_PIXELS


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Winograd.apply(x.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _in_bands(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_input, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        if torch.is_grad_enabled():  # for second derivatives
            x, maps = x.movedim(3, 1), grad.movedim(3, 1)
            grad_weight = conv2d_weight(x, weight.shape, maps, padding=1)
            grad_input = conv2d_input(x.shape, weight, maps, padding=1).movedim(1, 3)
        else:
            grad_weight = _weight_gradient(x, grad) if for_weight else None
            grad_input = None
            if for_input:  # `kernels` is slow on a transposed view
                grad_input = _in_bands(grad, weight.transpose(0, 1).contiguous().flip(2, 3), None)
        return grad_input, grad_weight, grad.sum((0, 1, 2)) if for_bias else None


def kernels(weight: Tensor, bias: Tensor | None) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each row of points, the six weights [6 * O, I] and their biases."""
    taps = weight.flatten(2).mT  # no copy, even of a slice of the input channels
    for row, mix in enumerate(_kernel_mixes(weight)):
        # Every output takes the product of point (1, 1) once.
        biases = None if bias is None or row != 1 else torch.outer(torch.arange(6) == 1, bias).flatten()
        yield _mix(mix, taps).transpose(0, 1).flatten(0, 1), biases


def convolve(x: Tensor, rows: slice, products: Iterable[Product], outputs: int) -> Tensor:
    """Some rows of the result for [B, H, W, I], as a view that leaves out the padding."""
    mixed = _mixed_down(x, rows, MIX_INPUTS)
    _, groups, width, inputs = mixed.shape
    results = mixed if outputs == inputs else x.new_empty(6, groups, width, outputs)
    points = _mixed_across(mixed, MIX_INPUTS)  # zip would hold one row while it makes the next
    for product, result in zip(products, results, strict=True):
        _mix(MIX_OUTPUTS, product(next(points)).view(-1, 6, outputs), result.view(-1, 4, outputs))
    y = _mix(MIX_OUTPUTS, results.flatten(2).transpose(0, 1)).view(len(x), -1, width, outputs)
    return y[:, : rows.stop - rows.start, : x.shape[2]]


def _in_bands(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = None
    for images, rows in _bands(x, BAND_ELEMENTS // max(weight.shape[:2])):
        products = (partial(linear, weight=w, bias=b, groups=6) for w, b in kernels(weight, bias))
        part = convolve(x[images], rows, products, len(weight))
        if result is None:  # only now, after the first band's temporaries
            result = x.new_empty(*x.shape[:3], len(weight))
        result[images, rows] = part
        del part
    assert result is not None
    return result


def _weight_gradient(x: Tensor, grad: Tensor) -> Tensor:
    outputs, inputs = grad.shape[3], x.shape[3]
    total = x.new_zeros(9, outputs * inputs)
    for images, rows in _bands(x, BAND_ELEMENTS // (outputs + inputs)):
        grads = _mixed_across(_mixed_down(grad[images], rows, _MIX_GRADIENTS), _MIX_GRADIENTS)
        tiles = _mixed_across(_mixed_down(x[images], rows, MIX_INPUTS), MIX_INPUTS)
        for mix, left, right in zip(_kernel_mixes(x), grads, tiles, strict=True):
            points = [weight_gradient(left[:, j].contiguous(), right[:, j].contiguous()) for j in range(6)]
            total.addmm_(mix.T, torch.stack(points).flatten(1))
    return total.view(3, 3, outputs, inputs).permute(2, 3, 0, 1)


def _bands(x: Tensor, pixels: int) -> Iterator[tuple[slice, slice]]:
    """Even groups of images, or of one image's rows, of at most about that many pixels."""
    batch, height, width, _ = x.shape
    groups, strips = ceil(batch / max(pixels // (height * width), 1)), ceil(height * width / pixels)
    count, step = ceil(batch / groups), 4 * ceil(height / (4 * strips))
    for first in range(0, batch, count):
        for top in range(0, height, step):
            yield slice(first, first + count), slice(top, min(top + step, height))


def _mixed_down(x: Tensor, rows: slice, matrix: list[list[int]]) -> Tensor:
    """Six mixtures [groups, W, C] of each four `rows`, with their two neighbours if `matrix` reads six.

    The images lie one below another, and each row follows the last in memory. One row or column of zeros
    between two pads both, so a tile starts at every fourth pixel.
    """
    (batch, height, width, channels), span = x.shape, len(matrix[0])
    margin, count = (span - 4) // 2, rows.stop - rows.start
    tall, wide = 4 * ceil((count + (batch > 1)) / 4), 4 * (width // 4 + 1)
    padded = x.new_zeros(batch * tall + 2 * margin, wide, channels)
    top, bottom = max(rows.start - margin, 0), min(rows.stop + margin, height)
    places = padded[margin - rows.start + top :].unfold(0, bottom - top, tall).movedim(3, 1)
    places[:batch, :, margin : margin + width] = x[:, top:bottom]
    groups = batch * tall // 4
    flat = x.new_empty(6 * groups * wide + 2, channels)
    flat[-2:] = 0  # the last tile reads them
    mixed = flat[:-2].view(6, groups, wide, channels)
    _mix(matrix, padded.flatten(1).unfold(0, span, 4).mT, mixed.flatten(2).transpose(0, 1))
    return mixed


def _mixed_across(mixed: Tensor, matrix: list[list[int]]) -> Iterator[Tensor]:
    """Each row of the tiles' points, [tiles, 6, C]."""
    _, groups, width, channels = mixed.shape
    for row in mixed:
        tiles = row.as_strided((groups * width // 4, len(matrix[0]), channels), (4 * channels, channels, 1))
        yield _mix(matrix, tiles)


def _mix(matrix: list[list[int]] | Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
    matrix = torch.as_tensor(matrix, dtype=x.dtype, device=x.device)
    return torch.bmm(matrix.expand(len(x), -1, -1), x, out=out)


def _kernel_mixes(like: Tensor) -> Tensor:
    """[6, 6, 9], from a kernel's taps to its points."""
    mix = like.new_tensor(MIX_KERNEL)
    return torch.kron(mix, mix).view(6, 6, 9)
