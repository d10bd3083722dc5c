"""Padding, rolling and cutting into windows, as one index."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from densevit.ops import backend

# Added to the logits of tokens that only the roll brought together. The paper's code does not use -inf.
MASKED = -100.0


class Layout(NamedTuple):
    """For a map of T tokens and windows of N slots."""

    tokens: Tensor  # windows x N: the token in each slot, or T for padding
    slots: Tensor  # T: each token's slot, counted over all windows
    kinds: Tensor  # windows: 2 for the last row of windows, plus 1 for the last column
    masks: Tensor | None  # 4 x N x N: what each kind of window adds to its logits, if shifted


def window_layout(height: int, width: int, window: int, shift: int, device: torch.device) -> Layout:
    # A CUDA graph would go on reading a cached index after the cache had freed it.
    if backend.is_plain() or torch.compiler.is_compiling() or _capturing(device):
        return _layout(height, width, window, shift, device)
    return _cached_layout(height, width, window, shift, device)


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@lru_cache(maxsize=64)
def _cached_layout(height: int, width: int, window: int, shift: int, device: torch.device) -> Layout:
    with torch.inference_mode(False):  # training may use it later
        return _layout(height, width, window, shift, device)


def _layout(height: int, width: int, window: int, shift: int, device: torch.device) -> Layout:
    def count(size: int) -> Tensor:
        return torch.arange(size, device=device)

    rows, columns, area = (height + window - 1) // window, (width + window - 1) // window, window * window
    row, column, inside = count(rows)[:, None, None], count(columns)[None, :, None], count(area)

    y = _wrap(row * window + inside // window + shift, rows * window)
    x = _wrap(column * window + inside % window + shift, columns * window)
    tokens = torch.where((y < height) & (x < width), y * width + x, height * width)

    y = _wrap(count(height)[:, None] - shift, rows * window)
    x = _wrap(count(width) - shift, columns * window)
    slots = (y // window * columns + x // window) * area + y % window * window + x % window

    kinds = 2 * (row == rows - 1) + (column == columns - 1)
    masks = None
    if shift:
        # Only the last row and column of windows hold tokens that wrapped round.
        kind = count(4)[:, None]
        from_top = (kind >= 2) & (inside // window >= window - shift)
        from_left = (kind % 2 == 1) & (inside % window >= window - shift)
        regions = 2 * from_top + from_left
        masks = MASKED * (regions[:, :, None] != regions[:, None, :])
    return Layout(tokens.flatten(0, 1), slots.flatten(), kinds.flatten(), masks)


def _wrap(position: Tensor, length: int) -> Tensor:
    """position % length, in a form that ONNX export takes with a free length."""
    return torch.where(
        position < 0, position + length, torch.where(position < length, position, position - length)
    )
