"""Adaptive average pooling."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend


def adaptive_average(x: Tensor, size: int | tuple[int, int]) -> Tensor:
    """Pools an NCHW map to `size`. Traced or exported, it holds for every size of `x`, unlike torch's."""
    if not (backend.is_plain() or torch.compiler.is_compiling()):
        return F.adaptive_avg_pool2d(x, size)
    height, width = (size, size) if isinstance(size, int) else size
    return _averages(x, x.shape[2], height) @ x @ _averages(x, x.shape[3], width).T


def _averages(like: Tensor, length: int, bins: int) -> Tensor:
    """[bins, length]: a bin averages every position that overlaps its share of the axis."""
    position, bin_ = torch.arange(length, device=like.device), torch.arange(bins, device=like.device)[:, None]
    inside = ((position * bins < (bin_ + 1) * length) & ((position + 1) * bins > bin_ * length)).to(
        like.dtype
    )
    return inside / inside.sum(1, keepdim=True)
