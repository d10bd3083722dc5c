"""Non-maximum suppression and RoIAlign."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F


def nms_mask(boxes: Tensor, classes: Tensor, threshold: float) -> Tensor:
    """As `overlaps.nms_mask`. Classes are moved apart, and the boxes that are kept become flags at once."""
    count = int(boxes.shape[1])
    boxes = boxes + classes[..., None] * (boxes.max() - boxes.min() + 1)
    ranks = torch.arange(count, 0, -1).float() * (classes >= 0)
    return _Suppression.apply(boxes, ranks[:, None], count, threshold)[:, 0] > 0


class _Suppression(torch.autograd.Function):
    """Boxes [sets, N, 4] and scores [sets, 1, N] to the scores of those kept, and zeros."""

    @staticmethod
    def forward(ctx: Any, boxes: Tensor, scores: Tensor, count: int, threshold: float) -> Tensor:
        return scores.clone()  # the tracer needs only the shape

    @staticmethod
    def symbolic(graph: Any, boxes: Any, scores: Any, count: int, threshold: float) -> Any:
        most, overlap, least, zero = (
            graph.op("Constant", value_t=torch.tensor([value])) for value in (count, threshold, 0.5, 0.0)
        )
        kept = graph.op("NonMaxSuppression", boxes, scores, most, overlap, least)
        blank = graph.op("Mul", scores, zero)
        return graph.op("ScatterND", blank, kept, graph.op("GatherND", scores, kept)).setType(scores.type())


def pyramid_roi_align(
    maps: Sequence[Tensor],
    strides: Sequence[float],
    rois: Tensor,
    levels: Tensor,
    size: int,
    sampling_ratio: int,
    aligned: bool,
) -> Tensor:
    """As `roi_align.pyramid_roi_align`, for RoIs inside the image, by one RoiAlign on the stacked levels.

    Each level repeats its border, which is what RoIAlign reads within a pixel of a map.
    """
    width = maps[0].shape[3]
    strips = [F.pad(level, (1, 1 + width - level.shape[3], 1, 1), mode="replicate") for level in maps]
    corners, top = rois[:, 1:], 1
    placed = torch.zeros_like(corners)
    for index, (strip, stride) in enumerate(zip(strips, strides, strict=True)):
        origin = torch.tensor([1.0, 0, 1, 0]) + torch.tensor([0.0, 1, 0, 1]) * top
        placed = torch.where(levels[:, None] == index, corners / stride + origin, placed)
        top = top + strip.shape[2]
    return _RoIAlign.apply(torch.cat(strips, 2), placed, rois[:, 0].long(), size, sampling_ratio, aligned)


class _RoIAlign(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, boxes: Tensor, images: Tensor, size: int, *settings: Any) -> Tensor:
        return x.new_zeros(boxes.shape[0], x.shape[1], size, size)  # the tracer needs only the shape

    @staticmethod
    def symbolic(graph: Any, x: Any, boxes: Any, images: Any, size: int, ratio: int, aligned: bool) -> Any:
        return graph.op(
            "RoiAlign",
            *(x, boxes, images),
            coordinate_transformation_mode_s="half_pixel" if aligned else "output_half_pixel",
            output_height_i=size,
            output_width_i=size,
            sampling_ratio_i=ratio,
        )
