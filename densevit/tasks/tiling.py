"""Predicts a large image in overlapping windows, each of which the model sees as an image of its own."""

from collections.abc import Iterable
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from densevit.console import Progress


class Span(NamedTuple):
    """A window along one axis, and the part that is nearer to its centre than to any other's."""

    window: slice
    core: slice

    @property
    def core_inside(self) -> slice:
        return slice(self.core.start - self.window.start, self.core.stop - self.window.start)


def spans(length: int, window: int, overlap: int) -> list[Span]:
    """The fewest windows, evenly spread, that cover `length` and overlap by at least `overlap`."""
    window = min(window, length)
    count = 1 if window == length else 1 - (window - length) // (window - overlap)
    starts = np.linspace(0, length - window, count).astype(int).tolist()
    cuts = [0, *((first + window + second) // 2 for first, second in pairwise(starts)), length]
    return [
        Span(slice(start, start + window), slice(*core))
        for start, core in zip(starts, pairwise(cuts), strict=True)
    ]


def windows(pixels: np.ndarray, window: int, overlap: int) -> Iterable[tuple[Span, Span]]:
    down, across = (spans(length, window, overlap) for length in pixels.shape[:2])
    return Progress(list(product(down, across)), "window")
