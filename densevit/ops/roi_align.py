"""RoIAlign over all levels of a feature pyramid at once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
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

    Without our kernel it is one sparse product with the table of pixels, as a bin is a weighted sum of the
    few pixels under it. The host then waits once, for the number of terms. Positions and sums are in float32
    at least.
    """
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

    *starts, pixels = accumulate((level.shape[2] * level.shape[3] for level in maps), initial=0)
    shapes = [(level.shape[3], level.shape[2], start) for level, start in zip(maps, starts, strict=True)]
    layout = upload(shapes, rois.device, torch.int32)
    scales = upload([1 / stride for stride in strides], rois.device, dtype)
    settings = size, sampling_ratio, aligned
    takes_atomics = dtype == torch.float32 and not torch.are_deterministic_algorithms_enabled()
    if takes_atomics and backend.uses_kernel(pyramid_roi_align, maps, strides, rois, levels, *settings):
        from densevit.ops.triton.roi_align import roi_align

        return roi_align(flatten_levels(maps), layout, scales, rois, levels, *settings).permute(0, 3, 1, 2)

    extents, start = layout[levels].split(2, dim=1)
    axes = _Axes(rois[:, 1:] * scales[levels, None] - 0.5 * aligned, extents, *settings)
    rows, weights, offsets = _terms(axes, rois[:, :1].int() * pixels + start, extents[:, :1])
    table = flatten_levels(maps).flatten(0, 1).to(dtype)
    pooled = F.embedding_bag(rows, table, offsets, mode="sum", per_sample_weights=weights)
    return pooled.to(maps[0].dtype).view(len(rois), size, size, -1).permute(0, 3, 1, 2)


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


class _Axes:
    """Where bins sample, along x and along y. Tensors are [RoI, axis, bin, sample or pixel]."""

    def __init__(self, boxes: Tensor, extents: Tensor, size: int, sampling_ratio: int, aligned: bool) -> None:
        start, end = boxes[..., None, None].split(2, dim=1)
        self.extents = extents[..., None, None]
        self.step = (end - start if aligned else (end - start).clamp(min=1)) / size
        self.origins = start + torch.arange(size, device=boxes.device)[:, None] * self.step
        self.samples = torch.full_like(start, sampling_ratio) if sampling_ratio > 0 else self.step.ceil()
        self.divisor = self.samples.clamp(min=1)
        ends = self._clamped(self._positions(F.pad(self.divisor - 1, (1, 0)))).int()
        self.first, last = ends.aminmax(dim=-1, keepdim=True)
        self.spans = torch.minimum(last + 2, self.extents) - self.first

    def weights(self, most_samples: int, longest_span: int) -> Tensor:
        """Each bin's weights for its pixels, from `first` on."""
        sample = torch.arange(most_samples, device=self.step.device)
        positions = self._positions(torch.minimum(sample, self.divisor - 1))
        share = ((sample < self.samples) & (positions >= -1) & (positions <= self.extents)) / self.divisor
        positions = self._clamped(positions)
        pixel, beyond = positions.long() - self.first, positions.frac() * share
        weights = positions.new_zeros(*positions.shape[:-1], longest_span + 1)
        return weights.scatter_add_(-1, pixel, share - beyond).scatter_add_(-1, pixel + 1, beyond)

    def _positions(self, sample: Tensor) -> Tensor:
        return self.origins + (sample + 0.5) * self.step / self.divisor

    def _clamped(self, positions: Tensor) -> Tensor:
        return torch.minimum(positions.relu(), self.extents - 1)


def _terms(axes: _Axes, map_starts: Tensor, map_widths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The table row and the weight of every term, and where each bin's terms begin."""

    def by_bin(values: Tensor) -> tuple[Tensor, Tensor]:
        """[RoI, axis, bin, 1] to an x part and a y part that broadcast to [RoI, bin row, bin column]."""
        return values[:, 0].mT, values[:, 1]

    across, down = by_bin(axes.spans)
    counts = (across * down).flatten()
    sizes = torch.stack([axes.divisor.max().long(), axes.spans.max().long(), counts.sum()])
    most_samples, longest_span, total = sizes.tolist()
    weights = axes.weights(most_samples, longest_span)
    int_range = partial(torch.arange, dtype=torch.int32, device=counts.device)
    weight_starts = int_range(0, weights.numel(), weights.shape[-1]).view_as(axes.spans)

    offsets = counts.cumsum(0, dtype=torch.int32) - counts
    left, top = by_bin(axes.first)
    corners = map_starts[..., None] + top * map_widths[..., None] + left
    facts = (offsets.view_as(corners), across, corners, map_widths[..., None], *by_bin(weight_starts))
    bins = torch.repeat_interleave(counts, output_size=total)
    offset, span, corner, width, x_start, y_start = (
        fact.expand_as(corners).flatten().index_select(0, bins) for fact in facts
    )
    term = int_range(total).sub_(offset)
    y = term.div(span, rounding_mode="trunc")
    x = term.sub_(y * span)
    weights = weights.flatten()
    products = weights.index_select(0, x_start.add_(x)) * weights.index_select(0, y_start.add_(y))
    return corner.add_(y * width).add_(x), products, offsets
