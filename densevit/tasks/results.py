"""What all tasks' predictions share. Coordinates are pixels of the image as a viewer shows it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import cv2
import numpy as np
from PIL import Image

from densevit.data.image_kind import ImageKind, as_picture
from densevit.data.inputs import Input, read_input
from densevit.errors import UserError, unknown_name
from densevit.tasks.drawing import Colour, Overlay

USUAL_THRESHOLD = 0.3  # for weights that hold none


class Naming(NamedTuple):
    """Each label's name and colour, and its category id in the training data if the weights say."""

    classes: tuple[str, ...]
    palette: tuple[Colour, ...]
    category_ids: tuple[int | str | None, ...] | None = None
    threshold: float = USUAL_THRESHOLD  # the score from which a detection counts


class Shape(NamedTuple):
    """An object or a region, as labelling tools know them."""

    label: int
    box: list[float]  # x1, y1, x2, y2
    polygons: list[np.ndarray]  # none for a plain box

    @classmethod
    def of(cls, label: int, polygons: list[np.ndarray]) -> Self:
        corners = np.vstack(polygons)
        return cls(label, [*corners.min(0).tolist(), *corners.max(0).tolist()], polygons)


@dataclass(eq=False)
class Result:
    """`labels` index `classes` and `palette`, which list all that the model knows."""

    classes: tuple[str, ...] = field(repr=False)
    palette: tuple[Colour, ...] = field(repr=False)
    labels: np.ndarray
    path: Path | None = field(default=None, kw_only=True)  # the image's, if it came from a file
    image_kind: ImageKind | None = field(default=None, kw_only=True, repr=False)  # how `draw` reads it
    frame: int | None = field(default=None, kw_only=True, repr=False)  # its number, if it is from a video
    time: float | None = field(default=None, kw_only=True, repr=False)  # that frame's, in seconds

    def draw(self, image: Input | None = None) -> Image.Image:
        """The image that this was predicted from, by default that at `path`, with the prediction on it."""
        if (shown := self.path if image is None else image) is None:
            raise UserError("This result is not from an image's file, so `draw` needs its image.")
        return self.draw_over(read_input(shown, self.image_kind))

    def draw_over(self, pixels: np.ndarray) -> Image.Image:
        """As `draw`, for an array from `read_input` that may be changed."""
        pixels = as_picture(pixels)
        overlay = Overlay(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels))
        self._paint(overlay)
        return overlay.finish()

    def pictures(self, pixels: np.ndarray, min_score: float) -> dict[str, Image.Image]:
        """What `densevit predict` saves, as "labels" and "overlay". `pixels` may be changed."""
        return {}

    def shapes(self, min_score: float) -> list[Shape]:
        """What `densevit predict --labels` saves."""
        raise NotImplementedError

    def summary(self) -> list[dict[str, Any]]:
        """The classes found, as plain data."""
        raise NotImplementedError

    def _paint(self, overlay: Overlay) -> None:
        raise NotImplementedError

    def _is_class(self, name: str) -> np.ndarray:
        if name not in self.classes:
            raise unknown_name("class", name, self.classes)
        return np.isin(self.labels, [label for label, other in enumerate(self.classes) if other == name])


@dataclass(eq=False)
class Scored(Result):
    """Entries with a label and a score, best first.

    A position, a slice, positions, a bool for each entry or a class's name select some, as the same type.
    """

    scores: np.ndarray

    @property
    def names(self) -> list[str]:
        return [self.classes[label] for label in self.labels]

    def __len__(self) -> int:
        return len(self.labels)

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key: int | slice | str | Sequence[int] | np.ndarray) -> Self:
        if isinstance(key, bool | np.bool_):  # from comparing the list `names`, which NumPy would let pass
            raise IndexError("One bool selects nothing. For the entries of a class, write result['name'].")
        chosen = self._is_class(key) if isinstance(key, str) else key
        return self._take(np.atleast_1d(np.arange(len(self))[chosen]))

    def above(self, score: float) -> Self:
        """Those that score at least `score`."""
        return self[self.scores >= score]

    def _take(self, indices: np.ndarray) -> Self:
        return replace(self, labels=self.labels[indices], scores=self.scores[indices])


class Records:
    """The entries of `densevit predict`'s JSON files. `dataset` is the test set's config."""

    def __init__(self, naming: Naming, dataset: Mapping[str, Any], paths: Sequence[Path]) -> None:
        self.naming = naming

    def of_class(self, label: int) -> dict[str, Any]:
        colour = f"#{bytes(self.naming.palette[label]).hex()}"
        return dict(label=label, name=self.naming.classes[label], colour=colour)

    def of_image(self, path: Path, result: Any, pictures: Mapping[str, str]) -> list[dict[str, Any]]:
        return [dict(self.origin(path, result), **pictures, classes=result.summary())]

    @staticmethod
    def origin(path: Path, result: Any) -> dict[str, Any]:
        moment = {} if result.frame is None else dict(frame=result.frame, time=round(result.time, 6))
        return dict(file_name=os.fspath(path), **moment)
