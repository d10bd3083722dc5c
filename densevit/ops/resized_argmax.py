"""The best class at each pixel of enlarged logits, which are never held whole."""

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.resampling import bands, resize_tile, tile_side


def resized_logits(logits: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """[K, h, w] by the matrices [H, h] and [W, w] to [K, H, W], in the matrices' precision."""
    with torch.autocast(logits.device.type, enabled=False):
        return down.to(logits.device) @ (logits.to(down.dtype) @ across.to(logits.device).T)


def resized_argmax(logits: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """`resized_logits(...).argmax(0)`. The matrices are on the host, and mostly zero."""
    if backend.is_plain():
        return resized_logits(logits, down, across).argmax(0)
    if backend.is_triton(logits):
        from densevit.ops.triton.resized_argmax import argmax

        return argmax(logits, down, across)
    side = tile_side(logits[None])
    row_bands, column_bands = bands(down, side), bands(across, side)
    down, across = (matrix.to(logits.device, non_blocking=True) for matrix in (down, across))
    labels = logits.new_empty(len(down), len(across), dtype=torch.int64)
    with torch.autocast(logits.device.type, enabled=False):
        for rows, source_rows in row_bands:
            strip = logits[:, source_rows].transpose(0, 1)[:, None].to(down.dtype).contiguous()
            for columns, source_columns in column_bands:
                matrices = down[rows, source_rows], across[columns, source_columns]
                labels[rows, columns] = _best(resize_tile(strip[..., source_columns], *matrices)[:, 0])
    return labels


def _best(tile: Tensor) -> Tensor:
    """argmax over axis 1 of [H, K, W]. On a CPU argmax is not vectorised, but max pooling is."""
    if not tile.is_cpu:
        return tile.argmax(1)
    classes_as_pixels = tile.transpose(1, 2)[..., None]
    return F.max_pool2d(classes_as_pixels, (tile.shape[1], 1), return_indices=True)[1][..., 0, 0]
