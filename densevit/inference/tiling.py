"""Predicts a large image in overlapping windows, each of which the model sees as an image of its own."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torchvision.ops import batched_nms

from densevit.console import Progress
from densevit.inference.results import Detections, Segmentation

SAME_OBJECT_IOU = 0.5
_EDGE = 0.01  # a box this near to a window's edge, as a share of the window, may be cut off by it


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


def _windows(pixels: np.ndarray, window: int, overlap: int) -> Iterable[tuple[Span, Span]]:
    down, across = (spans(length, window, overlap) for length in pixels.shape[:2])
    return Progress(list(product(down, across)), "window")


def segment_in_windows(
    predict: Callable[[np.ndarray], Segmentation], pixels: np.ndarray, window: int, overlap: int
) -> Segmentation:
    """Each pixel takes its label from the window in which it has the most context."""
    labels = None
    for down, across in _windows(pixels, window, overlap):
        part = predict(pixels[down.window, across.window])
        if labels is None:
            labels = np.empty(pixels.shape[:2], part.labels.dtype)
        labels[down.core, across.core] = part.labels[down.core_inside, across.core_inside]
    assert labels is not None
    return replace(part, labels=labels)


def detect_in_windows(
    predict: Callable[[np.ndarray], Detections], pixels: np.ndarray, window: int, overlap: int
) -> Detections:
    """Keeps what lies whole in a window. A pass over the whole image finds what fits into none."""
    height, width = pixels.shape[:2]
    whole = predict(pixels)
    merged = [whole]
    for down, across in _windows(pixels, window, overlap):
        part = predict(pixels[down.window, across.window])
        left, top = across.window.start, down.window.start
        bounds = np.array([left, top, across.window.stop, down.window.stop])
        part.boxes += (left, top, left, top)
        if part.masks:
            part.masks = [
                replace(m, shape=(height, width), left=m.left + left, top=m.top + top) for m in part.masks
            ]
        cut = (abs(part.boxes - bounds) <= max(_EDGE * window, 1)) & (bounds != (0, 0, width, height))
        merged.append(part.select(np.flatnonzero(~cut.any(axis=1))))
    fields: dict[str, Any] = {
        name: np.concatenate([getattr(part, name) for part in merged])
        for name in ("labels", "scores", "boxes")
    }
    masks = [mask for part in merged for mask in part.masks or ()]
    everything = replace(whole, masks=masks if masks else whole.masks, **fields)
    tensors = (torch.from_numpy(fields[name]) for name in ("boxes", "scores", "labels"))
    return everything.select(batched_nms(*tensors, SAME_OBJECT_IOU).numpy())
