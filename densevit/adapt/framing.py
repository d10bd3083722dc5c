"""Chooses the scale at which a model sees the images, and the window that it trains on."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from densevit.tasks.base import Extents, Recipe, Size

MOST_ZOOM = 2.0
LEAST_SIDE = 224  # smaller images are enlarged to this, whatever the zoom
LARGE = 1536  # an image whose long side stays above this is cut into tiles


@dataclass(frozen=True)
class Framing:
    """`seen` is a typical image's size after `zoom`. Images are fitted into `scale`, or else zoomed alike."""

    zoom: float
    seen: Size
    scale: tuple[int, int] | None
    finest: float | None  # the size of the small things, in the images' own pixels

    def resizing(self, ratio: float = 1) -> dict[str, Any]:
        """The arguments of `Resize` or `RandomWindow`."""
        if self.scale:
            return dict(scale=tuple(round(side * ratio) for side in self.scale))
        return dict(scale_factor=self.zoom * ratio)

    def window(self, most: Size, multiple: int = 32) -> Size:
        """The smallest that holds a typical image, within `most`."""
        height, width = (multiple * math.ceil(side / multiple) for side in self.seen)
        return min(height, most[0]), min(width, most[1])


class Windows(NamedTuple):
    """How many training windows cover an image, and the pixels of one if that is known."""

    per_image: int = 1
    pixels: int | None = None


def choose_framing(extents: Extents, rule: Recipe, usual_side: int, size: int | None) -> Framing:
    """`usual_side` is the short side that the config gives an image whose objects ask for no more."""
    height, width = np.median(extents.images, axis=0)
    shorts, longs = np.sort(extents.images, axis=1).T
    short, long = float(np.median(shorts)), float(np.median(longs))
    (least, ample), finest = rule.detail, None
    zoom = min(usual_side / short, max(MOST_ZOOM, min(LEAST_SIDE, usual_side) / short))
    if extents.things:
        sizes = _class_sizes(extents, short / shorts)
        finest = float(np.quantile(sizes, 0.25, method="lower"))
        # Enlarging costs every class its context, so each has a vote on that.
        enlarged = float((least / sizes).clip(1, MOST_ZOOM).mean())
        zoom = max(zoom, enlarged if finest < least else min(1, ample / finest))
    scale: tuple[int, int] | None
    if size:
        zoom, scale = size / long, (size, size)
    elif min(zoom, 1) * long > LARGE:
        zoom, scale = min(1.0, 2.0 ** math.ceil(math.log2(zoom))), None
    else:
        zoom = min(zoom, LARGE / long)
        side = 16 * max(2, round(short * zoom / 16))
        zoom, widest = side / short, float(np.quantile(longs / shorts, 0.95))
        scale = min(LARGE, 16 * math.ceil(side * widest / 16)), side
    if np.mean((extents.images[:, 0] > extents.images[:, 1]) != (height > width)) > 0.25:
        height = width = math.sqrt(short * long)  # upright images among wide ones
    return Framing(zoom, (max(1, round(height * zoom)), max(1, round(width * zoom))), scale, finest)


def _class_sizes(extents: Extents, to_typical: np.ndarray) -> np.ndarray:
    """Each class's lower quartile, as it would be in a typical image."""
    images, labels, sizes = np.array(extents.things).T
    sizes = sizes * to_typical[images.astype(int)]
    return np.array([np.quantile(sizes[labels == label], 0.25) for label in np.unique(labels)])
