"""Deformable RoI pooling (Dai et al., 2017): RoIAlign whose bins each move by a learned offset."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops.upload import upload


def deformable_roi_pool(
    features: Tensor, rois: Tensor, shifts: Tensor, scale: float, sampling_ratio: int
) -> Tensor:
    """Pools each RoI (image, x1, y1, x2, y2) to [RoIs, C, rows, columns], as one sparse product.

    `shifts` [RoIs, 2, rows, columns] move each bin along x and y, in units of its RoI's width and height.
    The host waits once, for the number of samples. The shifts' gradient is the true derivative, from which
    mmcv's kernel departs for samples beyond the centres of the outermost pixels.
    """
    _, channels, height, width = features.shape
    count, _, rows, columns = shifts.shape
    device = features.device
    start, end = (rois[:, 1:] * scale - 0.5).split(2, dim=1)
    step = (end - start) / upload([columns, rows], device)
    grid = (torch.full_like(step, sampling_ratio) if sampling_ratio > 0 else step.ceil()).nan_to_num(0, 0, 0)
    grid = grid.clamp(min=0).long()
    places = torch.meshgrid(*(torch.arange(n, device=device) for n in (columns, rows)), indexing="xy")
    origins = start[..., None] + torch.stack(places).flatten(1) * step[..., None]
    origins = (origins + shifts.flatten(2) * (end - start)[..., None]).mT.flatten(0, 1)

    # From here on a row is one sample.
    counts = grid.prod(1).repeat_interleave(rows * columns)
    firsts, bins = counts.cumsum(0) - counts, torch.repeat_interleave(counts)
    owner, number = bins // (rows * columns), torch.arange(len(bins), device=device) - firsts[bins]
    grid = grid[owner]
    within = torch.stack([number % grid[:, 0], number // grid[:, 0]], dim=1).to(step.dtype)
    points = origins[bins] + (within + 0.5) * step[owner] / grid
    extents = upload([width, height], device)
    share = ((points >= -1) & (points <= extents)).all(1).to(step.dtype) / counts[bins]
    points = torch.minimum(points.nan_to_num(0).clamp(min=0), extents - 1)
    before = points.detach().long()
    x, y = torch.stack([before, torch.minimum(before + 1, extents - 1)], dim=2).unbind(1)
    across, down = torch.stack([1 - (points - before), points - before], dim=2).unbind(1)

    pixels = ((rois[owner, :1].long() * height + y) * width)[..., None] + x[:, None]
    weights = (down * share[:, None])[..., None] * across[:, None]
    table = features.permute(0, 2, 3, 1).contiguous().flatten(0, 2)
    sums = F.embedding_bag(
        pixels.flatten(), table, 4 * firsts, mode="sum", per_sample_weights=weights.flatten()
    )
    return sums.view(count, rows, columns, channels).permute(0, 3, 1, 2)
