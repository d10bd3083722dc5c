"""A run's losses and scores by step, as history.json and curves.png."""

import json
import re
from math import isfinite
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from densevit.checkpoints.format import plain
from densevit.console import warn
from densevit.files import replacing, write_json

Row = dict[str, float]


class History:
    """`train` and `val` are lists of rows, each with its `step`. `stopped` is where a hook ended the run."""

    def __init__(self) -> None:
        self.train: list[Row] = []
        self.val: list[Row] = []
        self.stopped: int | None = None

    def read(self, folder: Path, step: int) -> None:
        """Takes over what a run had recorded by `step`."""
        path = folder / "history.json"
        try:
            saved = json.loads(path.read_bytes())
            self.train = [row for row in saved["train"] if row["step"] <= step]
            self.val = [row for row in saved["val"] if row["step"] <= step]
            self.stopped = step if saved.get("stopped") == step else None
        except (OSError, ValueError, LookupError, TypeError):
            warn(f"{path} is missing or unreadable, so the curves begin after step {step}.")

    def write(self, folder: Path) -> None:
        stop = dict(stopped=self.stopped) if self.stopped else {}
        write_json(folder / "history.json", dict(train=self.train, val=self.val, **stop), indent=None)

    def draw(self, folder: Path) -> None:
        # DETR repeats its losses for each decoder layer, as d0.loss_cls and so on.
        losses = [name for name in _names(self.train) if "loss" in name and not name[1:2].isdigit()]
        panels = [
            ("Training loss", self.train, losses),
            ("Learning rate", self.train, ["lr"]),
            ("Validation", self.val, list(filter(_is_headline, _names(self.val)))),
        ]
        panels = [panel for panel in panels if panel[1]]
        figure = Figure(figsize=(5 * max(len(panels), 1), 4), layout="constrained")
        for number, (title, rows, names) in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), number, title=title, xlabel="step")
            for name in names[:10]:  # one for each of matplotlib's colours
                points = [(row["step"], row[name]) for row in rows if name in row]
                label = name.replace("$", r"\$")  # a class name is not a formula
                axes.plot(*zip(*points, strict=True), marker="." if len(points) < 50 else "", label=label)
            axes.grid(alpha=0.3)
            axes.legend(fontsize="small")
        with replacing(folder / "curves.png") as file:
            figure.savefig(file, format="png")


def scalars(metrics: dict[str, Any]) -> Row:
    """The metrics that are finite numbers."""
    return {
        name: value
        for name, value in plain(metrics).items()
        if isinstance(value, int | float) and isfinite(value)
    }


def with_portable_names(row: Row) -> Row:
    """For the visualiser: MLflow allows few signs in a name, and both it and DVCLive make it a path."""

    def spelt(sign: re.Match[str]) -> str:
        return "_at_" if sign[0] == "@" else f"_{ord(sign[0]):x}_"

    return {re.sub(r"[^\w ./-]|(?<![^/])[./]|/$", spelt, name): value for name, value in row.items()}


def describe(row: Row) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in row.items())


def headline(scores: Row) -> str:
    return describe({name: score for name, score in scores.items() if _is_headline(name)})


def _is_headline(metric: str) -> bool:
    """Not COCO's recalls, nor its scores by object size."""
    return not re.search(r"AR(_[sml])?@|_[sml]$", metric)


def _names(rows: list[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row if name != "step"))
