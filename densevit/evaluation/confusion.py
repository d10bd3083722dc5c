"""Draws a confusion matrix, and writes its counts."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from densevit.data.captions import caption, quiet_fonts

_MOST_DRAWN = 150
_MOST_NUMBERED = 20


def write_confusion(matrix: np.ndarray, classes: Sequence[str], path: Path) -> None:
    """Rows are true classes. The picture gives shares of a row; the CSV beside it gives counts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A spreadsheet would run a name that begins like a formula.
    cells = [f"'{name}" if name.startswith(tuple("=+-@\t\r")) else name for name in classes]
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8") as file:
        rows = ([name, *row] for name, row in zip(cells, matrix.tolist(), strict=True))
        csv.writer(file).writerows([["true \\ predicted", *cells], *rows])

    weight = matrix.sum(0) + matrix.sum(1)
    shown = np.sort(np.argsort(-weight, kind="stable")[: np.clip(np.count_nonzero(weight), 1, _MOST_DRAWN)])
    shares = (100 * matrix[shown] / np.maximum(matrix[shown].sum(1, keepdims=True), 1))[:, shown]
    numbered = len(shown) <= _MOST_NUMBERED
    side = 3.5 + len(shown) * (0.35 if numbered else 0.14)
    figure = Figure(figsize=(side + 1, side), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=100), label="% of the true class", shrink=0.7
    )
    names = [caption(classes[label]) for label in shown]
    text: dict[str, Any] = dict(parse_math=False, fontsize=9 if numbered else 7)
    axes.set_xticks(range(len(shown)), names, rotation=90, **text)
    axes.set_yticks(range(len(shown)), names, **text)
    axes.set(xlabel="Predicted", ylabel="True")
    for row, column in np.argwhere(shares >= 0.5) if numbered else ():
        share = shares[row, column]
        axes.text(
            column, row, f"{share:.0f}", ha="center", va="center", color="w" if share > 55 else "k", **text
        )
    with quiet_fonts():
        figure.savefig(path, dpi=110)
