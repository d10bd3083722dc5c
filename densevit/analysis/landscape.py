"""The loss on a random, filter-normalised plane through the weights (Li et al., arXiv 1712.09913)."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from matplotlib.colors import BoundaryNorm
from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import Loss, NotApplicable, Result, squared_norm, trainable, working_copy
from densevit.console import Progress

_TABLE = re.compile(r"(pos_embed|rel_pos|relative_)[^.]*$")


@torch.no_grad()
def loss_landscape(
    model: nn.Module,
    loss: Loss,
    batches: Sequence[Any],
    weight_decay: float = 0.0,
    points: int = 21,
    seed: int = 0,
) -> Result:
    """On `points` x `points` places from -1 to 1, with the same batches at each.

    Returns:
        The `steps`; the mean `loss` by [a][b]; and the `surface`, which is that plus
        `weight_decay / 2 * |w|²`, less its minimum.
    """
    model = working_copy(model)
    weights, generator = trainable(model), torch.Generator().manual_seed(seed)
    planes = [
        (weight, weight.clone(), direction(weight, generator), direction(weight, generator))
        for name, weight in weights.items()
        if weight.ndim > 1 and not _TABLE.search(name)
    ]
    steps = np.linspace(-1, 1, points).tolist()
    losses, norms = np.empty((2, points, points))
    for i, j in Progress(list(product(range(points), repeat=2)), "landscape point"):
        for weight, origin, first, second in planes:
            weight.copy_(origin).add_(first, alpha=steps[i]).add_(second, alpha=steps[j])
        losses[i, j] = np.mean([loss(model, batch).item() for batch in batches])
        norms[i, j] = squared_norm(weights.values())
    losses[np.isinf(losses)] = np.nan  # far from the trained weights, a network may overflow
    if np.isnan(losses).all():
        raise NotApplicable("The model's loss is not finite.")
    surface = losses + weight_decay / 2 * norms
    surface -= np.nanmin(surface)
    return dict(steps=steps, loss=losses.tolist(), surface=surface.tolist(), weight_decay=weight_decay)


def direction(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Gaussian, with each output filter as long as the weight's."""
    noise = torch.randn(weight.shape, generator=generator).to(weight).flatten(1)
    lengths = weight.flatten(1).norm(dim=1, keepdim=True)
    return (noise * lengths / noise.norm(dim=1, keepdim=True)).view(weight.shape)


def draw(results: Mapping[str, Result]) -> Figure:
    figure, (planes, cuts) = plotting.panels(results, rows=2)
    for result, above, below in zip(results.values(), planes, cuts, strict=True):
        steps, losses = result["steps"], np.array(result["loss"])
        surface = np.array(result["surface"]).T
        # Evenly spaced levels would show nothing of the basin when the rim is thousands of times as high.
        levels = np.expm1(np.linspace(0, np.log1p(np.nanmax(surface) or 1) * 1.001, 17))
        filled = above.contourf(steps, steps, surface, levels, norm=BoundaryNorm(levels, 256))
        figure.colorbar(filled, ax=above, format="%.3g", label="loss + penalty, above the minimum")
        above.set(xlabel="a", ylabel="b", aspect="equal")
        middle = len(steps) // 2
        below.plot(steps, losses[:, middle], ".-", label="along a")
        below.plot(steps, losses[middle], ".-", label="along b")
        below.set(xlabel="step", ylabel="loss without the penalty")
        below.set_yscale("log" if np.nanmin(losses) > 0 else "linear")
        below.legend(fontsize="small")
        below.sharey(cuts[0])
    return figure
