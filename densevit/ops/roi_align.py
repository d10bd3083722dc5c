"""RoIAlign over all levels of a feature pyramid at once."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torchvision
from torch import Tensor

from densevit.ops import backend
from densevit.ops.onnx import boxes as onnx
from densevit.ops.sparse_roi_align import sparse_roi_align
from densevit.ops.upload import upload


def flatten_levels(maps: Sequence[Tensor]) -> Tensor:
    """The pixels of NCHW maps as rows, [batch, pixels, channels], one level after another."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(1, 2) for level in maps], dim=1)


def pyramid_roi_align(
    maps: Sequence[Tensor],
    strides: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    size: int,
    sampling_ratio: int = 0,
    aligned: bool = True,
) -> Tensor:
    """Pools each RoI (image, x1, y1, x2, y2) from the map that `levels` names, to [RoIs, C, size, size].

    The result is channels-last in memory. Positions and sums are in float32 at least.
    """
    if backend.is_exporting():
        return onnx.pyramid_roi_align(maps, strides, rois, levels, size, sampling_ratio, aligned)
    dtype = torch.promote_types(maps[0].dtype, torch.float32)
    rois = rois.detach().to(dtype).nan_to_num(0, 0, 0)
    if len(rois) == 0:  # every map still gets its gradient, of zeros
        return torch.cat([level[:0, :, :1, :1] for level in maps]).repeat(1, 1, size, size)
    if backend.is_plain():
        pooled = rois.new_zeros(len(rois), maps[0].shape[1], size, size)
        for level, (features, stride) in enumerate(zip(maps, strides, strict=True)):
            here = levels == level
            pooled[here] = _roi_align(
                features.to(dtype), rois[here], size, 1 / stride, sampling_ratio, aligned
            )
        return pooled.to(maps[0].dtype)

    starts = accumulate((level.shape[2] * level.shape[3] for level in maps[:-1]), initial=0)
    shapes = [(level.shape[3], level.shape[2], start) for level, start in zip(maps, starts, strict=True)]
    layout = upload(shapes, rois.device, torch.int32)
    scales = upload([1 / stride for stride in strides], rois.device, dtype)
    settings, pool = (size, sampling_ratio, aligned), sparse_roi_align
    allows_atomics = dtype == torch.float32 and not torch.are_deterministic_algorithms_enabled()
    if allows_atomics and backend.uses_kernel(pyramid_roi_align, maps, strides, rois, levels, *settings):
        from densevit.ops.triton import roi_align as kernel

        pool = kernel.roi_align
    return pool(flatten_levels(maps), layout, scales, rois, levels, settings).permute(0, 3, 1, 2)


def _roi_align(features: Tensor, rois: Tensor, size: int, scale: float, ratio: int, aligned: bool) -> Tensor:
    """torchvision's, which has no second derivative of its own."""

    def pool(x: Tensor) -> Tensor:
        return torchvision.ops.roi_align(x, rois, size, scale, ratio, aligned)

    def spread(grad: Tensor) -> Tensor:
        return torch.ops.torchvision._roi_align_backward(
            grad, rois, scale, size, size, *features.shape, ratio, aligned
        )

    return _LinearMap.apply(features, pool, spread)


class _LinearMap(torch.autograd.Function):
    """The derivative of a linear map is its transpose, and so on."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Callable, transposed: Callable) -> Tensor:
        ctx.maps = transposed, apply
        return apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _LinearMap.apply(grad, *ctx.maps), None, None
