"""COCO's run-length encoding of masks, found from their edges."""

from itertools import pairwise
from typing import Any

import hotcoco
import numpy as np
import torch
from torch import Tensor

BATCH_PIXELS = 2**24


def encode_masks(
    masks: Tensor, corner: tuple[int, int] = (0, 0), size: tuple[int, int] | None = None
) -> list[dict[str, Any]]:
    """What pycocotools makes of [N, h, w] masks, with `counts` as text. Only edges leave the device.

    Masks may be crops, whose (top, left) `corner` lies in an image of `size` (height, width).
    """
    height, width = size or masks.shape[1:]
    encoded = []
    for batch in masks.split(max(BATCH_PIXELS // max(masks.shape[1] * masks.shape[2], 1), 1)):
        mask, row, column = _edges(batch.bool())
        span = height * width + 1
        # Runs go down the columns. Where one goes on into the next column, its two edges cancel.
        position = mask * span + (column + corner[1]) * height + row + corner[0]
        position, repeats = np.unique(position, return_counts=True)
        mask, position = np.divmod(position[repeats == 1], span)
        bounds = np.searchsorted(mask, np.arange(len(batch) + 1)).tolist()
        for start, end in pairwise(bounds):
            counts = np.diff(position[start:end], prepend=0, append=height * width).tolist()
            if counts[-1] == 0:
                counts.pop()
            text = hotcoco.mask.rle_to_string(dict(size=[height, width], counts=counts))
            encoded.append(dict(size=[height, width], counts=text))
    return encoded


def _edges(masks: Tensor) -> tuple[np.ndarray, ...]:
    """The mask, row and column of each pixel that differs from the one above, with zeros all around."""
    count, height, width = masks.shape
    edges = masks.new_zeros(count, height + 1, width)
    edges[:, 1:] = masks
    edges[:, :-1].view(torch.uint8).bitwise_xor_(masks.view(torch.uint8))
    # NumPy skips zeros many at a time, which torch does not do on a CPU.
    found = np.flatnonzero(edges.numpy()) if edges.is_cpu else edges.flatten().nonzero()[:, 0].cpu().numpy()
    return np.unravel_index(found, edges.shape)
