"""A typical call of each operation that has a Triton kernel.

Sizes are those in the headline models, or `small` ones for the interpreter.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from densevit.ops.factorized_attention import factorized_attention
from densevit.ops.local_attention import local_attention
from densevit.ops.pyramid import add_enlarged
from densevit.ops.resampling import resize_matrix
from densevit.ops.resized_argmax import resized_argmax
from densevit.ops.resized_cross_entropy import resized_cross_entropy
from densevit.ops.window_attention import window_attention

Call = tuple[Callable, list[Tensor]]


def _random(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def _maps(device: torch.device, *shapes: tuple[int, ...]) -> list[Tensor]:
    maps = (torch.randn(shape, device=device) for shape in shapes)
    return [x.contiguous(memory_format=torch.channels_last).requires_grad_() for x in maps]


def _cross_entropy(small: bool, device: torch.device) -> Call:
    side = 4 if small else 128
    labels = torch.randint(150, (2, 4 * side, 4 * side), device=device)
    weights = torch.ones(labels.shape, device=device)
    return lambda x: resized_cross_entropy(x, labels, weights, False), _maps(device, (2, 150, side, side))


def _argmax(small: bool, device: torch.device) -> Call:
    side = 4 if small else 128
    matrix = resize_matrix(side, 4 * side, False)
    logits = torch.randn(side, side, 150, device=device).permute(2, 0, 1)
    return lambda x: resized_argmax(x, matrix, matrix), [logits]


def _pyramid(small: bool, device: torch.device) -> Call:
    width, side = (16, 8) if small else (512, 128)
    inputs = _maps(device, (2, width, side, side), (2, width, side // 2, side // 2), (width, width, 3, 3))
    return lambda fine, coarse, kernel: add_enlarged(fine, coarse, False, kernel), inputs


def _window(small: bool, device: torch.device) -> Call:
    size = (1, 8, 9) if small else (2, 200, 304)
    return partial(window_attention, window=7, shift=3), _random(device, (*size, 288), (288,), (3, 49, 49))


def _factorized(small: bool, device: torch.device) -> Call:
    size = (1, 4, 5, 1, 3, 2, 27) if small else (2, 32, 32, 3, 3, 8, 27)
    width = size[3] * size[5] * size[6]
    return factorized_attention, _random(device, size, (width, 1, 7, 7), (width,))


def _local(small: bool, device: torch.device) -> Call:
    size = (1, 4, 5, 2, 8) if small else (32, 56, 56, 8, 8)
    inputs = _random(device, size, size, size, (size[3], 7, 7, 8))
    return lambda q, k, v, relative: local_attention(q, k, v, 7, relative), inputs


KERNELS = {
    "resized-cross-entropy": _cross_entropy,
    "resized-argmax": _argmax,
    "pyramid": _pyramid,
    "window-attention": _window,
    "factorized-attention": _factorized,
    "local-attention": _local,
}
