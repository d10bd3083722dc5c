"""CARAFE's upsampling (Wang et al., 2019): each new pixel weighs the window around its source pixel.

The new pixels of one source share their window, so they are one small matrix product. Taking a row of the
window at a time holds `size` copies of the features, where unfolding would hold `size` squared.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F


def carafe(features: Tensor, masks: Tensor, size: int, groups: int, scale: int) -> Tensor:
    """Upsamples [N, C, H, W] by `scale`. `masks` are [N, groups * size * size, H * scale, W * scale]."""
    weights = _by_source(masks, groups, scale).split(size, dim=2)
    output = features.new_zeros(*weights[0].shape[:2], features.shape[1] // groups)
    for weight, window in zip(weights, _window_rows(features, size, groups), strict=True):
        output.baddbmm_(weight, window)
    return _as_map(output, features, groups, scale)


def carafe_gradients(
    grad: Tensor, features: Tensor, masks: Tensor, size: int, groups: int, scale: int
) -> tuple[Tensor, Tensor]:
    """Those of the features and of the masks."""
    batch, channels, height, width = features.shape
    grad, half = _by_source(grad, groups, scale), size // 2
    by_mask = torch.cat([grad @ window.mT for window in _window_rows(features, size, groups)], dim=2)
    padded = grad.new_zeros(batch * groups, height + 2 * half, width + 2 * half, channels // groups)
    for row, weight in enumerate(_by_source(masks, groups, scale).split(size, dim=2)):
        parts = (weight.mT @ grad).unflatten(0, (batch * groups, height, width))
        for column, part in enumerate(parts.unbind(3)):
            padded[:, row : row + height, column : column + width] += part
    by_feature = padded[:, half : half + height, half : half + width].permute(0, 3, 1, 2)
    return by_feature.reshape(features.shape), _as_map(by_mask, features, groups, scale)


def _window_rows(features: Tensor, size: int, groups: int) -> Iterator[Tensor]:
    """Each row of every window, as [sources, size, channels of a group]."""
    pixels = features.unflatten(1, (groups, -1)).flatten(0, 1).permute(0, 2, 3, 1)
    padded = F.pad(pixels, (0, 0, *[size // 2] * 4)).contiguous()
    for row in range(size):
        yield padded[:, row : row + features.shape[2]].unfold(2, size, 1).mT.flatten(0, 2)


def _by_source(x: Tensor, groups: int, scale: int) -> Tensor:
    """An upsampled map as [N * groups * H * W sources, scale * scale, channels of a group]."""
    x = x.unflatten(3, (-1, scale)).unflatten(2, (-1, scale)).unflatten(1, (groups, -1))
    return x.permute(0, 1, 3, 5, 4, 6, 2).contiguous().flatten(4, 5).flatten(0, 3)


def _as_map(x: Tensor, features: Tensor, groups: int, scale: int) -> Tensor:
    batch, _, height, width = features.shape
    x = x.view(batch, groups, height, width, scale, scale, x.shape[2]).permute(0, 1, 6, 2, 4, 3, 5)
    return x.flatten(5, 6).flatten(3, 4).flatten(1, 2)
