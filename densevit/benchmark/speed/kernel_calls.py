"""A typical call of each operation that has a Triton kernel.

Sizes are those in the headline models, or `small` ones for the interpreter.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from densevit.ops.convolutions import depthwise_gelu
from densevit.ops.deformable_attention import deformable_attention
from densevit.ops.factorized_attention import factorized_attention
from densevit.ops.local_attention import local_attention
from densevit.ops.overlaps import nms_mask
from densevit.ops.pyramid import add_enlarged
from densevit.ops.resampling import resize_matrix
from densevit.ops.resized_argmax import resized_argmax
from densevit.ops.resized_cross_entropy import resized_cross_entropy
from densevit.ops.roi_align import pyramid_roi_align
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


def _depthwise_gelu(small: bool, device: torch.device) -> Call:
    size = (1, 4, 5, 8) if small else (2, 200, 304, 512)
    return depthwise_gelu, _random(device, size, (size[3], 1, 3, 3), size[3:])


def _local(small: bool, device: torch.device) -> Call:
    size = (1, 4, 5, 2, 8) if small else (32, 56, 56, 8, 8)
    inputs = _random(device, size, size, size, (size[3], 7, 7, 8))
    return lambda q, k, v, relative: local_attention(q, k, v, 7, relative), inputs


def _deformable(small: bool, device: torch.device) -> Call:
    """An encoder layer of DINO: every cell reads points within a few cells of itself, at every level."""
    shapes = [(3, 4), (2, 2)] if small else [(100, 152), (50, 76), (25, 38), (13, 19)]
    axes = [[(torch.arange(size, device=device) + 0.5) / size for size in shape] for shape in shapes]
    centres = torch.cat([torch.cartesian_prod(*pair) for pair in axes])
    size = (1, len(centres), 2, len(shapes), 4) if small else (2, len(centres), 8, len(shapes), 4)
    offsets = 2 * torch.randn(*size, 2, device=device) / torch.tensor(shapes, device=device)[:, None]
    locations = (centres[:, None, None, None] + offsets).flip(-1).requires_grad_()
    value, weights = _random(device, (*size[:3], 32), size)
    return lambda value, *samples: deformable_attention(value, shapes, *samples), [value, locations, weights]


def _boxes(device: torch.device, *shape: int) -> Tensor:
    """In an image of 800x1216, with sides of 56 to 112 pixels."""
    corners = torch.rand(*shape, 2, device=device) * torch.tensor([1104, 688], device=device)
    return torch.cat([corners, corners + 56 * (1 + torch.rand_like(corners))], dim=-1)


def _roi_align(small: bool, device: torch.device) -> Call:
    count, stride, width, size = (2, 64, 8, 2) if small else (1024, 4, 256, 7)
    rois = torch.cat([torch.randint(2, (count, 1), device=device), _boxes(device, count)], dim=1)
    levels = torch.zeros(count, dtype=torch.long, device=device)
    maps = _maps(device, (2, width, 800 // stride, 1216 // stride))
    return lambda x: pyramid_roi_align([x], [stride], rois, levels, size), maps


def _nms(small: bool, device: torch.device) -> Call:
    shape = (2, 70) if small else (10, 2000)
    boxes, scores = _boxes(device, *shape), torch.rand(shape, device=device)
    return lambda scores: nms_mask(boxes, (scores > 0.05).int() - 1, 0.7), [scores]


KERNELS = {
    "resized-cross-entropy": _cross_entropy,
    "resized-argmax": _argmax,
    "pyramid": _pyramid,
    "window-attention": _window,
    "factorized-attention": _factorized,
    "depthwise-gelu": _depthwise_gelu,
    "local-attention": _local,
    "deformable-attention": _deformable,
    "roi-align": _roi_align,
    "nms": _nms,
}
