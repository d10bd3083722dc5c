"""Figures as text: their units, and the table of `densevit benchmark`."""

from collections.abc import Callable, Sequence
from typing import Any

from densevit.benchmark.measurement import Figures
from densevit.console import printable, table
from densevit.engine.hardware.timing import Timing


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB"


# Each figure's heading, and how it is written.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "parameters": ("parameters", lambda count: f"{count / 1e6:.2f} M"),
    "macs": ("MACs", lambda count: f"{count / 1e9:,.2f} G"),
    "operations": ("operations", "{:,}".format),
    "synchronisations": ("synchronisations", "{:,}".format),
    "time": ("time", lambda timing: str(Timing(**timing))),
    "peak_memory": ("peak memory", _mebibytes),
    "working_memory": ("working memory", _mebibytes),
}


def conditions(setting: Figures) -> str:
    names = [name for name in setting if name not in ("device", "small")]
    small = " A small run: its figures mean nothing." if setting["small"] else ""
    return f"{setting['device']}; {', '.join(f'{name} {setting[name]}' for name in names)}.{small}"


def benchmark_table(results: Sequence[Figures], peer: str | None) -> str:
    """A line for each config and step; the peer's line and the ratios follow it."""
    scored_cells = [_score_cells(result) for result in results]
    scores = sorted({name for cells in scored_cells for name in cells})
    rows = [["config", "step", *(heading for heading, _ in COLUMNS.values()), *scores]]
    blanks = [""] * len(scores)
    for result, cells in zip(results, scored_cells, strict=True):
        scored = [cells.get(name, "") for name in scores]
        for name, step in result["steps"].items():
            label = f"{name}, {step['images']}x{step['size'][0]}x{step['size'][1]}, {step['precision']}"
            sides = step["sides"]
            rows.append([result["name"], label, *_cells(sides["ours"]), *scored])
            if peer:
                agreement = f"outputs differ by {step['error']:.0e}" if "error" in step else "other weights"
                rows.append([f"peer: {peer}", label, *_cells(sides["peer"]), *blanks])
                rows.append(
                    ["ours over the peer's", agreement, *_ratios(sides["ours"], sides["peer"]), *blanks]
                )
    data = dict.fromkeys(printable(result["data"]) for result in results if result["scores"])
    return table(rows) + (
        f"\n\nScores that are not marked as published were measured on {' and '.join(data)}." if data else ""
    )


def _score_cells(result: Figures) -> dict[str, str]:
    """By heading. A published score's sorts right after the measured one's."""
    cells = {name: f"{score:.1f}" for name, score in result["scores"].items()}
    if published := result.get("published"):
        known = {name: score for name, score in published["scores"].items() if name in cells}
        cells |= {f"{name} (published, {published['data']})": str(score) for name, score in known.items()}
    return cells


def _cells(side: Figures) -> list[str]:
    return [write(side[key]) for key, (_, write) in COLUMNS.items()]


def _ratios(ours: Figures, peer: Figures) -> list[str]:
    def ratio(key: str) -> str:
        if key == "time":
            share = ours[key]["median"] / peer[key]["median"]
            return f"{share:.2f} ({1 / share:.2f}x as fast)"
        return f"{ours[key] / peer[key]:.2f}" if peer[key] else ""

    return [ratio(key) for key in COLUMNS]
