"""The change in score when one unit is removed, without retraining."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import NotApplicable, Result, Score, units_of, working_copy
from densevit.console import Progress


def lesions(model: nn.Module, score: Score, whole_branches: bool = False) -> Result:
    """The `clean` score, and each removable unit's `change` to it.

    Attention and MLP branches are zeroed. In a conv block the identity replaces the 3x3 convolution, and
    strided blocks are skipped; with `whole_branches`, every conv block's branch is zeroed instead.
    """
    model = working_copy(model)
    units, removals = units_of(model), {}
    for unit in units:
        if unit.branch is not None and (whole_branches or unit.kind != "conv"):
            removals[unit] = _without_branch
        elif unit.spatial is not None:
            removals[unit] = _without_spatial
    if not removals:
        raise NotApplicable("No unit of the model can be removed this way.")
    clean, rows = score(model), []
    for unit, removal in Progress(removals.items(), "lesion"):
        with removal(unit):
            rows.append(dict(units[unit], change=score(model) - clean))
    return dict(clean=clean, units=rows)


@contextmanager
def _without_branch(unit: Any) -> Iterator[None]:
    def silence(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if unit.path is None:
            return torch.zeros_like(output)
        return output.index_fill(-2, torch.tensor(unit.path, device=output.device), 0)

    with unit.branch.register_forward_hook(silence):
        yield


@contextmanager
def _without_spatial(unit: Any) -> Iterator[None]:
    """The kernel becomes the identity's, so that a norm folded into the layer still applies."""
    weight = unit.spatial.weight
    kernel, weight.data = weight.data, nn.init.dirac_(torch.empty_like(weight), unit.spatial.groups)
    yield
    weight.data = kernel


def draw(results: Mapping[str, Result]) -> Figure:
    figure, (row,) = plotting.panels(results, share_y=True)
    for result, axes in zip(results.values(), row, strict=True):
        axes.axhline(0, color="k", linewidth=0.8)
        plotting.by_depth(axes, result["units"], "change", "change in score, in points", stems=True)
    return figure
