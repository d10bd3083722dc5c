"""The best class at each pixel of enlarged logits, which are never held whole."""

from itertools import product

import torch
from torch import Tensor

from densevit.ops import backend
from densevit.ops.cpu import argmax as cpu
from densevit.ops.resampling import bands, resize_tile, tile_side
from densevit.ops.upload import upload


def resized_logits(logits: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """[K, h, w] by the matrices [H, h] and [W, w] to [K, H, W], in the matrices' precision."""
    row_bands, column_bands = (bands(m, len(m) if backend.is_plain() else 256) for m in (down, across))
    down, across, logits = down.to(logits.device), across.to(logits.device), logits.to(down.dtype)
    result = logits.new_empty(len(logits), len(down), len(across))
    with torch.autocast(logits.device.type, enabled=False):
        for (rows, source_rows), (columns, source_columns) in product(row_bands, column_bands):
            wide = logits[:, source_rows, source_columns] @ across[columns, source_columns].T
            result[:, rows, columns] = down[rows, source_rows] @ wide
    return result


def resized_argmax(logits: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """`resized_logits(...).argmax(0)`. The matrices are on the host, mostly zero and never negative."""
    if backend.is_plain():
        return resized_logits(logits, down, across).argmax(0)
    if backend.uses_kernel(resized_argmax, logits, down, across):
        from densevit.ops.triton.resized_argmax import argmax

        return argmax(logits, down, across)
    side = tile_side(logits[None])
    row_bands, column_bands = bands(down, side), bands(across, side)
    down, across = upload(down, logits.device), upload(across, logits.device)
    labels = logits.new_empty(len(down), len(across), dtype=torch.int64)
    with torch.autocast(logits.device.type, enabled=False):
        for rows, source_rows in row_bands:
            strip = logits[:, source_rows].transpose(0, 1)[:, None].to(down.dtype).contiguous()
            for columns, source_columns in column_bands:
                matrices = down[rows, source_rows], across[columns, source_columns]
                labels[rows, columns] = _best(strip[..., source_columns], *matrices)
    return labels


def _best(source: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """The labels of one tile, from its source [h, 1, K, w]."""
    if not source.is_cpu:
        return resize_tile(source, down, across)[:, 0].argmax(1)
    return cpu.best_classes(source, down, across)
