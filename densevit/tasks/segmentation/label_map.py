"""A segmentor's result."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from PIL import Image

from densevit.data.discovery.class_lists import is_background
from densevit.errors import UserError
from densevit.evaluation.confusion import WRONG
from densevit.evaluation.review import Example
from densevit.tasks.drawing import Overlay
from densevit.tasks.polygons import regions_of
from densevit.tasks.results import Naming, Result, Shape
from densevit.tasks.tiling import windows

MOST_PROBABILITIES = 2**30


@dataclass(eq=False)
class Segmentation(Result):
    """`labels` is the [H, W] label map: uint8, or uint16 above 256 classes.

    A class's name selects its bool mask. Other keys index `labels`, and a region is a Segmentation again.
    """

    _probabilities: np.ndarray | None = field(default=None, repr=False)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.labels, dtype) if copy else np.asarray(self.labels, dtype)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._is_class(key)
        part = self.labels[key]
        if part.ndim != 2:
            return part
        known = self._probabilities
        chances = None if known is None else known[:, *np.index_exp[key]]
        return replace(self, labels=part, _probabilities=chances, path=None)

    @property
    def probabilities(self) -> np.ndarray:
        """float32 [classes, H, W]. They are large, so they are made only where they were asked for."""
        if self._probabilities is None:
            raise UserError("This result has no probabilities. Call predictor(image, probabilities=True).")
        return self._probabilities

    @property
    def polygons(self) -> dict[str, list[np.ndarray]]:
        """For each class that occurs, [P, 2] corners as x, y for each of its connected regions."""
        return {self.classes[label]: parts for label, parts in regions_of(self.labels, self.areas).items()}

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

    def pictures(self, pixels: np.ndarray, min_score: float) -> dict[str, Image.Image]:
        return dict(labels=self.label_image(), overlay=self.draw_over(pixels))

    def shapes(self, min_score: float) -> list[Shape]:
        """Each connected region. The background is what they leave."""
        regions = regions_of(self.labels, self.areas)
        labels = [label for label in regions if not is_background(self.classes[label])]
        return [Shape.of(label, [part]) for label in labels for part in regions[label]]

    def summary(self) -> list[dict[str, Any]]:
        return [dict(label=k, name=self.classes[k], pixels=area) for k, area in self.areas.items()]

    def _paint(self, overlay: Overlay) -> None:
        overlay.paint_classes(self.labels, self.classes, self.palette)


def check_probabilities(classes: int, height: int, width: int) -> None:
    if (count := classes * height * width) > MOST_PROBABILITIES:
        raise UserError(
            f"The probabilities of {classes} classes for a {width}x{height} image would take "
            f"{4 * count / 2**30:.1f} GiB, and the limit is 4. Predict a smaller image, or parts of it."
        )


def paint_truth(overlay: Overlay, labels: np.ndarray, naming: Naming) -> None:
    """Ignored pixels have the label after the last."""
    names, colours = [*naming.classes, "(ignored)"], [*naming.palette, (0, 0, 0)]
    overlay.paint_classes(overlay.resized(labels), names, colours)


def compare_maps(picture: Image.Image, example: Example, naming: Naming) -> dict[str, Image.Image]:
    truth, found = Overlay(np.array(picture)), Overlay(np.array(picture))
    paint_truth(truth, example.truth, naming)
    paint_truth(found, example.predicted, naming)
    mistakes = Overlay(np.array(picture.convert("L").convert("RGB")))
    wrong = (example.truth != example.predicted) & (example.truth < len(naming.classes))
    mistakes.pixels[mistakes.resized(wrong.view(np.uint8)) > 0] = WRONG
    return {"Truth": truth.finish(), "Prediction": found.finish(), "Wrong pixels": mistakes.finish()}


def segment_in_windows(
    predict: Callable[[np.ndarray], Segmentation], pixels: np.ndarray, window: int, overlap: int
) -> Segmentation:
    """Each pixel takes its label from the window in which it has the most context."""
    labels = chances = None
    for down, across in windows(pixels, window, overlap):
        part = predict(pixels[down.window, across.window])
        if labels is None:
            labels = np.empty(pixels.shape[:2], part.labels.dtype)
            if part._probabilities is not None:
                check_probabilities(len(part.probabilities), *labels.shape)
                chances = np.empty((len(part.probabilities), *labels.shape), np.float32)
        labels[down.core, across.core] = part.labels[down.core_inside, across.core_inside]
        if chances is not None:
            chances[:, down.core, across.core] = part.probabilities[:, down.core_inside, across.core_inside]
    assert labels is not None
    return replace(part, labels=labels, _probabilities=chances)
