"""RoIAlign as one sparse product, since a bin is a weighted sum of the few pixels under it.

That reads each of a bin's pixels once, not once for every sample, and keeps channels last. The host waits
once, for the number of terms.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F


def sparse_roi_align(
    table: Tensor,
    layout: Tensor,
    scales: Tensor,
    rois: Tensor,
    levels: Tensor,
    settings: tuple[int, int, bool],
) -> Tensor:
    """[batch, pixels, C] to [RoIs, size, size, C]. `settings` are the size, sampling ratio and alignment.

    Each level has its width, height and first pixel in `layout`, and its inverse stride in `scales`.
    """
    size, _, aligned = settings
    extents, start = layout[levels].split(2, dim=1)
    axes = _Axes(rois[:, 1:] * scales[levels, None] - 0.5 * aligned, extents, *settings)
    rows, weights, offsets = _terms(axes, rois[:, :1].int() * table.shape[1] + start, extents[:, :1])
    pixels = table.flatten(0, 1).to(rois.dtype)
    pooled = F.embedding_bag(rows, pixels, offsets, mode="sum", per_sample_weights=weights)
    return pooled.to(table.dtype).view(len(rois), size, size, -1)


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
