"""What a Predictor returns. Coordinates are pixels of the image as a viewer shows it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import cv2
import numpy as np
from PIL import Image

from densevit.inference.drawing import Colour, Overlay
from densevit.inference.inputs import Input, read_input


@dataclass(eq=False)
class Result:
    """`labels` index `classes` and `palette`, which list all that the model knows."""

    classes: tuple[str, ...] = field(repr=False)
    palette: tuple[Colour, ...] = field(repr=False)
    labels: np.ndarray

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def draw(self, image: Input) -> Image.Image:
        """The image that this was predicted from, with the prediction on it."""
        return self.draw_over(read_input(image))

    def draw_over(self, pixels: np.ndarray) -> Image.Image:
        """As `draw`, for a BGR array that may be changed."""
        overlay = Overlay(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels))
        self._paint(overlay)
        return overlay.finish()

    def _paint(self, overlay: Overlay) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Segmentation(Result):
    """`labels` is the [H, W] label map: uint8, or uint16 above 256 classes."""

    @property
    def areas(self) -> dict[int, int]:
        """The number of pixels of each label that occurs, largest first."""
        # bincount would widen the whole map to int64.
        bands = np.array_split(self.labels.ravel(), self.labels.size // 2**20 + 1)
        counts = np.sum([np.bincount(band, minlength=len(self.classes)) for band in bands], axis=0)
        return {
            int(label): int(counts[label]) for label in np.argsort(-counts, kind="stable") if counts[label]
        }

    @property
    def names(self) -> list[str]:
        """The classes that occur, largest first."""
        return [self.classes[label] for label in self.areas]

    def label_image(self) -> Image.Image:
        """An image whose values are the labels: with the palette, or 16-bit grey above 256 classes."""
        image = Image.fromarray(self.labels)
        if self.labels.dtype == np.uint8:
            # A short palette would be saved with fewer than 8 bits, which some readers rescale.
            image.putpalette(np.array(self.palette, np.uint8).tobytes().ljust(3 * 256, b"\0"))
        return image

    def _paint(self, overlay: Overlay) -> None:
        overlay.tint_classes(self.labels, self.palette)
        overlay.name_classes(self.labels, self.classes, self.palette)


@dataclass(frozen=True, eq=False)
class Mask:
    """One object's pixels, kept at the size of its own region. `np.asarray(mask)` is bool [H, W]."""

    shape: tuple[int, int]  # of the whole image
    left: int
    top: int
    width: int
    height: int
    stored: np.ndarray = field(repr=False)  # bool; coarser than the region in a large image

    @property
    def crop(self) -> np.ndarray:
        """bool [height, width]."""
        if self.stored.shape == (self.height, self.width):
            return self.stored
        return cv2.resize(self.stored * np.uint8(255), (self.width, self.height)) > 127

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        whole = np.zeros(self.shape, dtype or bool)
        whole[self.top : self.top + self.height, self.left : self.left + self.width] = self.crop
        return whole


@dataclass(eq=False)
class Detections(Result):
    """N objects, best first. `boxes` are [N, 4] as x1, y1, x2, y2; `masks` is None for a box detector."""

    scores: np.ndarray
    boxes: np.ndarray
    masks: list[Mask] | None

    def __len__(self) -> int:
        return len(self.labels)

    def above(self, score: float) -> Self:
        """Those that score at least `score`."""
        return self.select(np.flatnonzero(self.scores >= score))

    def select(self, indices: np.ndarray) -> Self:
        masks = None if self.masks is None else [self.masks[index] for index in indices]
        chosen = {name: getattr(self, name)[indices] for name in ("labels", "scores", "boxes")}
        return replace(self, masks=masks, **chosen)

    def _paint(self, overlay: Overlay) -> None:
        for label, mask in zip(self.labels, self.masks or (), strict=False):
            overlay.tint(mask.crop, mask.left, mask.top, self.palette[label])
        for label, score, box in zip(self.labels, self.scores, self.boxes, strict=True):
            overlay.frame(box, f"{self.classes[label]} {score:.0%}", self.palette[label])


@dataclass(eq=False)
class TopClasses(Result):
    """The likeliest classes, best first, with their probabilities."""

    scores: np.ndarray

    def _paint(self, overlay: Overlay) -> None:
        overlay.write(f"{self.names[0]} {self.scores[0]:.0%}", 0, 0, self.palette[self.labels[0]])
