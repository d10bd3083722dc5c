"""What a metric knows beyond its scores, and the report shows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmengine.dist import all_gather_object

from densevit.evaluation.confusion import Confusion
from densevit.evaluation.thresholds import Curve

WORST_IMAGES = 12
PICTURE_SIDE = 640


class Example(NamedTuple):
    """One image's mistakes. Its task knows how to draw `truth` and `predicted`."""

    path: str | None
    note: str
    truth: Any
    predicted: Any
    pixels: np.ndarray | None = None  # as `read_image` gives them, in place of those at `path`


@dataclass
class Review:
    confusion: Confusion
    by_class: dict[str, np.ndarray]  # from 0 to 1, or NaN; the first ranks the classes
    curve: Curve | None = None


class Worst:
    """The worst examples so far. Few are held, and only those that will be held are made."""

    def __init__(self) -> None:
        self.held: list[tuple[float, Example]] = []

    def offer(self, badness: float, make: Callable[..., Example], *arguments: Any) -> None:
        if badness > (self.held[-1][0] if len(self.held) == WORST_IMAGES else 0):
            self.held = _ranked([*self.held, (badness, make(*arguments))])

    def gather(self) -> list[Example]:
        """Those of all processes, each of which must call this."""
        everything = [entry for held in all_gather_object(self.held) for entry in held]
        return [example for _, example in _ranked(everything)]


def _ranked(entries: Sequence[tuple[float, Example]]) -> list[tuple[float, Example]]:
    # Samplers repeat images to give every process as many.
    distinct = {example.path or badness: (badness, example) for badness, example in entries}
    return sorted(distinct.values(), key=lambda entry: (-entry[0], entry[1].path or ""))[:WORST_IMAGES]


class Reviewer:
    """A metric that, after `begin_review`, fills `worst` and leaves a `review` in the main process.

    `confusion_matrix` is the path of a picture to draw. The counts go beside it as CSV.
    """

    worst: Worst | None = None
    review: Review | None = None
    threshold: float | None = None  # the score from which a prediction counts, where there is one

    def __init__(self, confusion_matrix: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.confusion_matrix = confusion_matrix

    def keep_review(self, review: Review) -> None:
        self.review = review
        if self.confusion_matrix:
            review.confusion.write(Path(self.confusion_matrix))

    def begin_review(self, threshold: float) -> Worst:
        """`threshold` is that of `densevit predict`."""
        self.worst = Worst()
        return self.worst
