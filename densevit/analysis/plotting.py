"""The kinds of plot that the analyses share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from densevit.analysis.common import Result
from densevit.data.captions import caption

DEPTHS = ScalarMappable(Normalize(0, 1), "plasma")
COLOURS = {"attention": "#d55e00", "mlp": "#0072b2", "conv": "#009e73"}  # any other unit is grey
PATH_MARKERS = "o^sDv"
WIDTH, HEIGHT = 3.9, 3.3  # of a panel, in inches
NAME_WIDTH = 40


def panels(models: Collection[str], rows: int = 1, share_y: bool = False) -> tuple[Figure, Any]:
    """A rows x models array of axes, under the models' names."""
    zoom = 1.3 if len(models) < 3 else 1
    figure = Figure((zoom * WIDTH * len(models), zoom * HEIGHT * rows), layout="constrained")
    grid = figure.subplots(rows, len(models), squeeze=False, sharey="row" if share_y else False)
    for axes, name in zip(grid[0], models, strict=True):
        axes.set_title(caption(name, NAME_WIDTH), fontsize=10, parse_math=False)
    return figure, grid


def overlay(results: Mapping[str, Result], x: str, y: str, style: str, **options: Any) -> Figure:
    """One pair of axes, with a line for each model through the values under the keys `x` and `y`."""
    figure = Figure((2 * WIDTH, 1.2 * HEIGHT), layout="constrained")
    axes = figure.add_subplot(**options)
    axes.grid(alpha=0.3)
    lines = [axes.plot(result[x], result[y], style)[0] for result in results.values()]
    names = [caption(name, NAME_WIDTH) for name in results]
    legend = figure.legend(lines, names, loc="outside right upper", frameon=False, fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def columns(units: Sequence[Result], *keys: str) -> list[np.ndarray]:
    return [np.array([unit[key] for unit in units], dtype=float) for key in keys]


def by_depth(axes: Any, units: Sequence[Result], key: str, label: str, stems: bool = False) -> None:
    """A point for each unit, coloured by its kind. Each path has a marker and a line of its own."""
    paths = sorted({unit["path"] for unit in units} - {None})
    if stems:
        depths, values = columns(units, "depth", key)
        axes.vlines(depths, 0, values, color="0.7", linewidth=1)
    for path in [] if stems else paths or [None]:
        own = [unit for unit in units if unit["path"] == path]
        axes.plot(*columns(own, "depth", key), color="0.7", linewidth=1)
    for kind, path in dict.fromkeys((unit["kind"], unit["path"]) for unit in units):
        group = [unit for unit in units if (unit["kind"], unit["path"]) == (kind, path)]
        marker = PATH_MARKERS[(path or 0) % len(PATH_MARKERS)]
        axes.plot(*columns(group, "depth", key), marker, color=COLOURS.get(kind, "0.3"), markersize=4)
    for kind in dict.fromkeys(
        unit["kind"] if unit["kind"] in COLOURS else "stem, downsampling" for unit in units
    ):
        axes.plot([], [], "o", color=COLOURS.get(kind, "0.3"), markersize=4, label=kind)
    for path in paths:
        marker = PATH_MARKERS[path % len(PATH_MARKERS)]
        axes.plot([], [], marker, color="k", fillstyle="none", markersize=4, label=f"path {path + 1}")
    axes.set(xlabel="normalised depth", ylabel=label, xlim=(-0.03, 1.03))
    options = dict(fontsize="small", frameon=False, handletextpad=0.1, columnspacing=0.6, borderaxespad=3.5)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, **options)


def matrix(
    axes: Any, values: Any, label: str, x: str, y: str, limits: Sequence[float], origin: str = "lower"
) -> None:
    low, high = limits
    colours = "RdBu_r" if low < 0 else "magma"
    image = axes.imshow(
        values, colours, vmin=low, vmax=high, origin=origin, aspect="auto", interpolation="nearest"
    )
    axes.figure.colorbar(image, ax=axes, label=label)
    axes.set(xlabel=x, ylabel=y)
    axes.locator_params(integer=True)


def tiles(axes: Any, pairs: Any, grid: Sequence[int], label: str, limits: Sequence[float]) -> None:
    """An N x N matrix as a grid of small maps, one for each of its rows."""
    height, width = grid
    maps = np.reshape(pairs, (height, width, height, width)).transpose(0, 2, 1, 3)
    framed = np.pad(maps, [(0, 0), (0, 1), (0, 0), (0, 1)], constant_values=np.nan)
    matrix(axes, framed.reshape(height * (height + 1), -1), label, "column", "row", limits, "upper")
    axes.set(xticks=[], yticks=[])
