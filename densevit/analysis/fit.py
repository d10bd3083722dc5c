"""Fit to the training images against error on the test images, and robustness to corruptions."""

from collections.abc import Callable, Iterable, Mapping
from statistics import fmean
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import nn

from densevit.analysis import plotting
from densevit.analysis.common import Loss, Result, Score, working_copy
from densevit.console import Progress


@torch.no_grad()
def fit_and_error(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    score: Score,
    size: Callable[[Any], int] = lambda batch: 1,
    corrupted: Mapping[str, Score] | None = None,
) -> Result:
    """The `training_loss` over batches, weighted by their `size`, and `test_error`: 100 less the score.

    With `corrupted`, also each of those scores, and their mean as `robustness`.
    """
    model = working_copy(model)
    losses, sizes = zip(*((loss(model, batch).item(), size(batch)) for batch in batches), strict=True)
    result: Result = dict(training_loss=fmean(losses, sizes), test_error=100 - score(model))
    if corrupted:
        scores = {name: scored(model) for name, scored in Progress(corrupted.items(), "corruption")}
        result.update(corrupted=scores, robustness=fmean(scores.values()))
    return result


def draw(results: Mapping[str, Result]) -> Figure:
    labels = dict(xlabel="training loss", ylabel="test error: 100 - score")
    return plotting.overlay(results, "training_loss", "test_error", "o", **labels)
