"""Writes a test's scores and mistakes as one page, which needs no other file and runs no script."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from densevit import __version__
from densevit.console import printable
from densevit.data.captions import ink_on
from densevit.evaluation.confusion import brief
from densevit.evaluation.review import Review
from densevit.evaluation.thresholds import THRESHOLDS, Curve, shares
from densevit.files import replacing

MATRIX_CLASSES = 24
COMMONEST_MISTAKES = 10


class Comparison(NamedTuple):
    """One of the worst images."""

    name: str
    note: str
    pictures: Mapping[str, Image.Image]  # by their titles


class Heading(NamedTuple):
    """What was scored, and how well."""

    model: str
    data: str
    headline: Mapping[str, float]  # in percent
    scores: Mapping[str, float]
    threshold: float | None
    is_stored: bool  # whether the threshold is the model's own


def write_report(path: Path, heading: Heading, review: Review | None, worst: Sequence[Comparison]) -> None:
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    pages.filters.update(percent=_percent, brief=brief, ink=ink_on, embedded=_embedded, line=_line)
    content: dict[str, Any] = dict(heading._asdict(), version=__version__, review=review, worst=worst)
    if review:
        hits, true, predicted = review.confusion.totals()
        columns = review.by_class | dict(Precision=shares(hits, predicted), Recall=shares(hits, true))
        ranked = np.argsort(np.where(true, next(iter(columns.values())), np.nan), kind="stable")
        content |= dict(
            columns=columns,
            labels=ranked[(true + predicted)[ranked] > 0].tolist(),
            totals=(true, predicted),
            precision=shares(hits.sum(), predicted.sum()),
            recall=shares(hits.sum(), true.sum()),
            grid=review.confusion.grid(MATRIX_CLASSES),
            mistakes=review.confusion.commonest(COMMONEST_MISTAKES),
            steps=_steps(review.curve) if review.curve else [],
        )
    with replacing(path) as file:
        file.write(pages.get_template("report.html.jinja").render(content).encode())


def _steps(curve: Curve) -> Sequence[tuple[float, ...]]:
    """The threshold, precision, recall and F1 at each tenth."""
    return [*zip(THRESHOLDS, curve.precision, curve.recall, curve.f1, strict=True)][100:-1:100]


def _line(values: np.ndarray) -> str:
    """The points of a polyline in a square of side 1,000."""
    points = zip(THRESHOLDS, values, strict=True)
    return " ".join(f"{1000 * x:.0f},{1000 * (1 - y):.0f}" for x, y in points if np.isfinite(y))


def _percent(share: float) -> str:
    return f"{100 * share:.1f}" if np.isfinite(share) else "\N{EN DASH}"


def _embedded(picture: Image.Image) -> str:
    picture.save(file := BytesIO(), "JPEG", quality=82, subsampling=0)
    return f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
