"""Writes a study as report.html, which needs no other file, and results.json."""

import re
from base64 import b64encode
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from importlib import import_module
from io import BytesIO
from pathlib import Path
from typing import Any

from densevit import __version__
from densevit.analysis.catalogue import ANALYSES
from densevit.analysis.common import Result
from densevit.analysis.plotting import NAME_WIDTH
from densevit.analysis.study import Study
from densevit.console import printable
from densevit.data.captions import caption, save_figure
from densevit.files import replacing, write_json

DPI = 130
FIGURES = {
    "clean": "score when intact",
    "nep": "NEP",
    "ape": "APE",
    "weight_decay": "weight decay",
    "strength": "strength of the noise",
    "training_loss": "training loss",
    "test_error": "test error",
    "robustness": "mean score under corruptions",
}
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>densevit analysis</title>
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 75rem;
  margin: 2rem auto; padding: 0 1rem }
p, ul { max-width: 52rem }
h2 { margin-top: 2.5rem; border-top: 1px solid #ddd; padding-top: 1rem }
img { max-width: 100%; height: auto }
table { border-collapse: collapse }
th, td { text-align: left; padding: .2rem 1.5rem .2rem 0; border-bottom: 1px solid #eee }
td:first-child, li { overflow-wrap: anywhere }
nav a { margin-right: 1rem; display: inline-block }
ul { color: #555; font-size: .9rem }
</style>
<h1>densevit analysis</h1>"""


def write_report(study: Study, folder: Path) -> Path:
    models = [
        dict(
            model=subject.name, task=subject.task.name, metric=subject.task.metric, images=len(subject.chosen)
        )
        | dict(batch_size=subject.step, seed=subject.seed)
        for subject in study.subjects
    ]
    results = {name: study.results[name] for name in ANALYSES if name in study.results}
    content = dict(densevit_version=__version__, models=models, analyses=results)
    write_json(folder / "results.json", content, indent=None)
    links = " ".join(f'<a href="#{name}">{ANALYSES[name].title}</a>' for name in results)
    labels = _labels([subject.name for subject in study.subjects])
    listed = [dict(model, shown_as=label) for model, label in zip(models, labels.values(), strict=True)]
    page = [HEAD, _table(listed), f"<p>The numbers are in results.json.</p><nav>{links}</nav>"]
    for name, by_model in results.items():
        page += _section(
            name, {label: by_model[model] for model, label in labels.items() if model in by_model}
        )
    with replacing(folder / "report.html") as file:
        file.write("\n".join([*page, "</html>\n"]).encode())
    return folder / "report.html"


def _labels(names: Sequence[str]) -> dict[str, str]:
    """The models' names without their folders, and numbered if that leaves any alike."""
    short = [re.sub(r"[^=/]*/", "", name) for name in names]
    if len({caption(name, NAME_WIDTH) for name in short}) < len(names):
        short = [f"{number}: {name}" for number, name in enumerate(short, 1)]
    return dict(zip(names, short, strict=True))


def _section(name: str, results: Mapping[str, Result]) -> Iterator[str]:
    entry = ANALYSES[name]
    yield f'<h2 id="{name}">{entry.title}</h2>'
    if found := {model: result for model, result in results.items() if "skipped" not in result}:
        figure, picture = import_module(f"densevit.analysis.{name}").draw(found), BytesIO()
        save_figure(figure, picture, DPI)
        source = f"data:image/png;base64,{b64encode(picture.getvalue()).decode()}"
        yield f"<p>{entry.reading}</p>"
        yield f'<img alt="{entry.title}" width="{figure.get_figwidth() * 100:.0f}" src="{source}">'
        rows = [
            dict(model=model) | {label: result[key] for key, label in FIGURES.items() if key in result}
            for model, result in found.items()
        ]
        if len(rows[0]) > 1:
            yield _table(rows)
    yield "<ul>"
    for model, result in results.items():
        if note := f"Does not apply. {result['skipped']}" if "skipped" in result else result.get("note"):
            yield f"<li><b>{_text(model)}</b>: {_text(note)}</li>"
    yield "</ul>"


def _table(rows: list[dict[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    head = "".join(f"<th>{key.replace('_', ' ')}</th>" for key in keys)
    body = ("".join(f"<td>{_text(row.get(key))}</td>" for key in keys) for row in rows)
    return "<table>" + "".join(f"<tr>{cells}</tr>" for cells in (head, *body)) + "</table>"


def _text(value: Any) -> str:
    if value is None:
        return "none"
    return f"{value:.4g}" if isinstance(value, float) else escape(printable(str(value)))
