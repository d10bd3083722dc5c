"""How many images share a pass through the model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from math import prod
from typing import TypeVar

import numpy as np
import torch

from densevit.errors import UserError

Key = TypeVar("Key")

# The pixels of the model's input in a pass. A CPU gains only while the features fit in its caches.
PASS_PIXELS = {"cpu": 8 * 224 * 224, "cuda": 4 * 800 * 1344}
MOST_IMAGES = 32
HELD_PIXELS = 2**23  # a batch is closed once the images, as they were read, have this many


def batch_size(size: Sequence[int], device: torch.device) -> int:
    """For inputs of this height and width."""
    return min(max(PASS_PIXELS[device.type] // max(prod(size), 1), 1), MOST_IMAGES)


def batches(
    images: Iterable[tuple[Key, np.ndarray]], size_for: Callable[[np.ndarray], int]
) -> Iterator[list[tuple[Key, np.ndarray]]]:
    """In order, and as large as suits the first image."""
    batch, size = [], 0
    try:
        for key, pixels in images:
            size = size or size_for(pixels)
            batch.append((key, pixels))
            if len(batch) == size or sum(prod(held.shape[:2]) for _, held in batch) >= HELD_PIXELS:
                yield batch
                batch = []
    except UserError:  # what came before a video's fault is still good
        yield from filter(None, [batch])
        raise
    yield from filter(None, [batch])
