"""Pasting masks, computing only the window around each box."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def paste_windows(
    rows: Tensor, across: Tensor, windows: Tensor, finish: Callable[[Tensor], Tensor]
) -> Tensor:
    """`finish(rows @ across)`, which is known to be zero outside the `windows` (x1, y1, x2, y2)."""
    # NumPy's zeros take no memory until they are written.
    zeros = np.zeros((*rows.shape[:2], across.shape[2]), np.uint8)
    pasted = torch.from_numpy(zeros).view(finish(rows[:0]).dtype)
    for index, (left, top, right, bottom) in enumerate(windows.long().tolist()):
        pasted[index, top:bottom, left:right] = finish(rows[index, top:bottom] @ across[index, :, left:right])
    return pasted
