"""Precision and recall against the score threshold, and the threshold that balances them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

THRESHOLDS = np.arange(1001) / 1000


@dataclass(frozen=True)
class Curve:
    """For each of `THRESHOLDS`, how many predictions score at least that, and how many of those are right."""

    kept: np.ndarray
    hits: np.ndarray
    wanted: int  # the number of true objects or images

    @classmethod
    def of(cls, scores: np.ndarray, right: np.ndarray, wanted: int) -> Self:
        kept, hits = (len(part) - np.sort(part).searchsorted(THRESHOLDS) for part in (scores, scores[right]))
        return cls(kept, hits, wanted)

    @property
    def precision(self) -> np.ndarray:
        return shares(self.hits, self.kept)

    @property
    def recall(self) -> np.ndarray:
        return shares(self.hits, self.wanted)

    @property
    def f1(self) -> np.ndarray:
        return shares(2 * self.hits, self.kept + self.wanted)

    def best(self) -> float | None:
        """The middle one of those with the highest F1, which leaves room on both sides. It needs a hit."""
        if not self.hits.any():
            return None
        (ties,) = np.nonzero(self.f1 == self.f1.max())
        return float(THRESHOLDS[ties[len(ties) // 2]])


def shares(parts: np.ndarray, wholes: np.ndarray | int) -> np.ndarray:
    """NaN where the whole is nothing."""
    return parts / np.where(wholes, wholes, np.nan)
