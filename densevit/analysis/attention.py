"""Attention matrices and their locality, and the similarity of position vectors (arXiv 2102.10882)."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from densevit.analysis import plotting
from densevit.analysis.common import NotApplicable, Result
from densevit.analysis.features import FeatureExtractor
from densevit.layers.peg import PEG
from densevit.layers.units import Unit
from densevit.ops import backend

LONGEST_SIDE = 16  # matrices keep this many evenly spaced rows and columns of a larger grid


def attention_maps(
    model: nn.Module, batches: Iterable[Tensor], block: int = 1, head: int | None = None
) -> Result:
    """Averages over images. A part that the model lacks is absent, and the `note` says so.

    Returns:
        `units`: the `locality` of each one that has a square matrix, also by `heads`, beside that of
        `uniform` attention. `attention`: the matrix of one of those, the `block`-th from 0, for one `head`
        or for their mean. `positions`: the cosines between the first table's or PEG's position vectors.
    """
    extractor, spy = FeatureExtractor(model), _Softmax()
    square = [unit for unit in extractor.units if unit.span]
    shown = square[min(block, len(square) - 1)] if square else None
    table = next((unit.table for unit in extractor.units if unit.table is not None), None)
    peg = next((module for module in extractor.backbone.modules() if isinstance(module, PEG)), None)
    if not square and table is None and peg is None:
        raise NotApplicable("The model has no patch-to-patch attention matrix, position table or PEG layer.")
    sums: dict[Any, Tensor] = {}
    grids, count = {}, 0

    def look(unit: Unit, maps: Tensor) -> None:
        if unit.span:
            grids[unit] = grid = maps.shape[2:] if unit.span == "grid" else _window(spy.latest)
            weights = spy.latest[..., -math.prod(grid) :, -math.prod(grid) :]
            weights = (weights / weights.sum(-1, keepdim=True)).nan_to_num_(0)
            means = weights.mean(0) * len(maps)
            add(unit, locality(means, grid))
            if unit is shown:
                add("attention", _thinned_pairs(means.mean(0) if head is None else means[head], grid))

    def add(key: Any, value: Tensor) -> None:
        sums[key] = value.double() + sums.get(key, 0)

    if table is None and peg is not None:
        peg.proj.register_forward_hook(lambda module, inputs, output: add("peg", output.sum(0)))
    for images in batches:
        with backend.using("plain"), spy:
            extractor.visit(images, look)
        count += len(images)

    extractor.described()
    result: Result = dict(units=[])
    for unit, grid in grids.items():
        heads = sums[unit] / count
        facts = dict(span=unit.span, grid=list(grid), uniform=_distances(grid).mean().item())
        result["units"].append(
            dict(extractor.seen[unit], locality=heads.mean().item(), heads=heads.tolist(), **facts)
        )
    if shown in grids:
        matrix, kept = sums["attention"] / count, [min(side, LONGEST_SIDE) for side in grids[shown]]
        result["attention"] = dict(name=extractor.units[shown]["name"], grid=kept, matrix=matrix.tolist())
    if table is not None or "peg" in sums:
        result["positions"] = position_similarity(sums["peg"].permute(1, 2, 0) if table is None else table)
    notes = {
        "It has no patch-to-patch attention matrix.": not grids,
        "It attends within windows, so matrices and distances are a window's.": any(
            unit.span == "window" for unit in grids
        ),
        "It has no position table or PEG layer.": "positions" not in result,
    }
    return dict(result, note=" ".join(note for note, applies in notes.items() if applies))


def locality(weights: Tensor, grid: Sequence[int]) -> Tensor:
    """The mean distance, in patches, over which ... x N x N weights reach."""
    return (weights * _distances(grid).to(weights)).sum(-1).mean(-1)


def position_similarity(vectors: Tensor) -> Result:
    """The `matrix` of cosines between h x w x C position vectors, and its `grid`."""
    kept = vectors.detach()[_spaced(vectors.shape[0])][:, _spaced(vectors.shape[1])]
    directions = F.normalize(kept.flatten(0, 1).double(), dim=1)
    return dict(grid=list(kept.shape[:2]), matrix=(directions @ directions.T).tolist())


class _Softmax(TorchFunctionMode):
    """Keeps the latest attention weights, whether a softmax or a fused kernel makes them."""

    latest: Tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        if func is F.scaled_dot_product_attention:
            q, k, _, *rest = args
            identity = torch.eye(k.shape[-2]).to(k).expand(*k.shape[:-1], -1)
            self.latest = func(q, k, identity, *rest, **kwargs or {})
        elif func in (torch.softmax, Tensor.softmax, F.softmax):
            self.latest = output
        return output


def _window(weights: Tensor) -> tuple[int, int]:
    side = math.isqrt(weights.shape[-1])
    if side * side != weights.shape[-1]:
        raise NotApplicable("The model's attention windows are not square.")
    return side, side


def _distances(grid: Sequence[int]) -> Tensor:
    places = torch.cartesian_prod(*(torch.arange(side, dtype=torch.float64) for side in grid))
    return torch.cdist(places, places)


def _spaced(side: int) -> list[int]:
    return np.linspace(0, side - 1, min(side, LONGEST_SIDE)).round().astype(int).tolist()


def _thinned_pairs(matrix: Tensor, grid: Sequence[int]) -> Tensor:
    kept = [y * grid[1] + x for y in _spaced(grid[0]) for x in _spaced(grid[1])]
    return matrix[kept][:, kept]


def draw(results: Mapping[str, Result]) -> Figure:
    figure, rows = plotting.panels(results, rows=4)
    for result, (reach, pairs, queries, positions) in zip(results.values(), rows.T, strict=True):
        if units := result["units"]:
            for unit in units:
                reach.plot([unit["depth"]] * len(unit["heads"]), unit["heads"], ".", color="0.75")
            reach.plot(*plotting.columns(units, "depth", "uniform"), "k:", label="uniform attention")
            plotting.by_depth(reach, units, "locality", "mean distance in patches")
        if shown := result.get("attention"):
            limits = (0, np.quantile(shown["matrix"], 0.995))
            plotting.matrix(
                pairs, shown["matrix"], f"weight in {shown['name']}", "key", "query", limits, "upper"
            )
            plotting.tiles(queries, shown["matrix"], shown["grid"], "each query's weights", limits)
        if shown := result.get("positions"):
            plotting.tiles(positions, shown["matrix"], shown["grid"], "cosine to each position", (-1, 1))
    for axes in rows.flat:
        if not axes.has_data():
            axes.set_axis_off()
    return figure
