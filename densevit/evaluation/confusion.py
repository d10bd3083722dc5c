"""Counts of true against predicted classes, and their picture."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from scipy.sparse import coo_array, eye_array, hstack
from scipy.sparse.csgraph import min_weight_full_bipartite_matching

from densevit.data.captions import caption, ink_on, save_figure
from densevit.evaluation.thresholds import shares

NONE, OTHERS = "(none)", "(others)"
RIGHT, WRONG = (0, 114, 178), (213, 60, 0)  # which the colour-blind also tell apart
_MOST_DRAWN = 150
_MOST_NUMBERED = 25
_FEWEST, _LEAST_IOU = 5, 0.25  # of a cell that speaks for another order of the classes


@dataclass(frozen=True)
class Confusion:
    """The cells that are not zero. A detector has one more label than classes, for nothing at all."""

    true: np.ndarray
    predicted: np.ndarray
    counts: np.ndarray
    classes: tuple[str, ...]
    unit: str  # what is counted
    has_none: bool = False

    @classmethod
    def of(
        cls, true: Any, predicted: Any, counts: Any, classes: Sequence[str], unit: str, has_none: bool = False
    ) -> Self:
        """Adds up the counts of equal pairs. One count stands for all."""
        counts = np.broadcast_to(counts, len(true)).astype(np.int64)
        cells = coo_array((counts, (true, predicted)), shape=(len(classes) + has_none,) * 2)
        cells.sum_duplicates()
        return cls(cells.row, cells.col, cells.data, tuple(map(str, classes)), unit, has_none)

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes + (NONE,) * self.has_none

    def totals(self) -> np.ndarray:
        """[3, classes]: how much of each is right, is there, and is predicted."""
        hits = self.counts * (self.true == self.predicted)
        parts = (self.true, hits), (self.true, self.counts), (self.predicted, self.counts)
        sums = [np.bincount(labels, counts, len(self.names)) for labels, counts in parts]
        return np.array(sums, np.int64)[:, : len(self.classes)]

    def summary(self) -> str:
        hits, true, predicted = self.totals().sum(1).tolist()
        if self.has_none:
            wrong, missed = predicted - hits, true - hits
            return f"{hits:,} detections are right and {wrong:,} wrong, and {missed:,} objects are missed"
        return f"{hits:,} {self.unit} are right and {true - hits:,} wrong"

    def commonest(self, count: int) -> list[tuple[str, str, int]]:
        """The largest mistakes, as the true name, the predicted name and their number."""
        order = np.argsort(-self.counts, kind="stable")
        cells = order[self.true[order] != self.predicted[order]][:count]
        return [(self.names[self.true[i]], self.names[self.predicted[i]], int(self.counts[i])) for i in cells]

    def permutation(self) -> list[tuple[str, str]]:
        """True names, each with the one it is predicted as, if the labels are evidently in another order.

        That takes two classes whose best partners, one to one, agree with them far better than their own
        labels do. Either one's partner is the other, or such classes hold most of what was recognised.
        """
        size = len(self.classes)
        known = np.maximum(self.true, self.predicted) < size
        true, predicted, counts = self.true[known], self.predicted[known], self.counts[known]
        ious = counts / (np.bincount(true, counts)[true] + np.bincount(predicted, counts)[predicted] - counts)
        own = np.bincount(true, ious * (true == predicted), size)
        # Each class has a spare partner too, so that all can be matched.
        gains = hstack([coo_array((1 + ious, (true, predicted)), shape=(size, size)), eye_array(size)], "csr")
        partners = min_weight_full_bipartite_matching(gains, maximize=True)[1]
        moved = (partners[true] == predicted) & (counts >= _FEWEST)
        moved &= ious > np.maximum(_LEAST_IOU, 3 * np.maximum(own[true], own[predicted]))
        is_chain = np.isin(predicted[moved], true[moved]).any()
        if moved.sum() < 2 or not (is_chain or counts[moved].sum() > 2 * counts[true == predicted].sum()):
            return []
        return [
            (self.classes[t], self.classes[p]) for t, p in zip(true[moved], predicted[moved], strict=True)
        ]

    def grid(self, most: int) -> "Grid":
        """The classes that occur. Of more than `most`, those with the fewest mistakes become one."""
        hits, true, predicted = self.totals()
        ranked = np.lexsort((-true, 2 * hits - true - predicted))
        ranked = ranked[(true + predicted)[ranked] > 0]
        shown, merges = np.sort(ranked[:most]), len(ranked) > most
        names = [*(self.classes[label] for label in shown), *[OTHERS] * merges, *[NONE] * self.has_none]
        places = np.full(len(self.names), len(shown))
        places[shown], places[len(self.classes) :] = np.arange(len(shown)), len(names) - 1
        counts = self._dense(places, len(names))
        is_hit = np.eye(len(names), dtype=bool)
        # A mistake counts against the recall of its row and the precision of its column.
        rows, columns = counts.sum(1, keepdims=True), counts.sum(0, keepdims=True)
        by_row, by_column = shares(counts, rows), shares(counts, columns)
        if self.has_none:
            by_row[-1], by_column[:, -1] = 0, 0
        weights = np.where(is_hit, shares(counts, rows + columns - counts), np.fmax(by_row, by_column))
        if merges:  # this cell holds both hits and mistakes
            weights[len(shown), len(shown)] = 0
        weights = np.nan_to_num(weights)[..., None] ** 0.7
        colours = 255 + weights * (np.where(is_hit[..., None], RIGHT, WRONG) - 255)
        return Grid(names, counts, colours.round().astype(np.uint8))

    def write(self, path: Path) -> None:
        """A picture, and beside it the counts of all classes as CSV. Rows are true classes."""
        path.parent.mkdir(parents=True, exist_ok=True)
        # A spreadsheet would run a name that begins like a formula.
        cells = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in self.names]
        matrix = self._dense(np.arange(len(cells)), len(cells))
        with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
            rows = ([name, *row.tolist()] for name, row in zip(cells, matrix, strict=True))
            csv.writer(file).writerows([["true \\ predicted", *cells], *rows])
        self.grid(_MOST_DRAWN).draw(self.summary(), path)

    def _dense(self, places: np.ndarray, size: int) -> np.ndarray:
        matrix = np.zeros((size, size), np.int64)
        np.add.at(matrix, (places[self.true], places[self.predicted]), self.counts)
        return matrix


@dataclass(frozen=True)
class Grid:
    """Hits are blue by their class's IoU, and mistakes red by their share of the row or of the column."""

    names: list[str]
    counts: np.ndarray
    colours: np.ndarray  # RGB

    def draw(self, title: str, path: Path) -> None:
        from matplotlib.figure import Figure

        numbered = len(self.names) <= _MOST_NUMBERED
        side = 4.5 + len(self.names) * (0.4 if numbered else 0.14)
        figure = Figure(figsize=(side + 1, side), layout="constrained")
        axes = figure.subplots()
        if self.names:
            axes.imshow(self.colours)
        names = [caption(name) for name in self.names]
        text: dict[str, Any] = dict(parse_math=False, fontsize=9 if numbered else 7)
        axes.set_xticks(range(len(names)), names, rotation=90, **text)
        axes.set_yticks(range(len(names)), names, **text)
        axes.set(xlabel="Predicted", ylabel="True")
        figure.suptitle(title, fontsize=10)
        for row, column in np.argwhere(self.counts) if numbered else ():
            ink = ink_on(self.colours[row, column])
            axes.text(
                column, row, brief(self.counts[row, column]), ha="center", va="center", color=ink, **text
            )
        save_figure(figure, path, dpi=110)


def brief(count: int) -> str:
    """Exact below 10,000, and otherwise to three digits."""
    rounded = float(f"{count:.3g}")
    for size, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if count >= 10_000 and rounded >= size:
            return f"{rounded / size:g}{letter}"
    return f"{count:,}"
