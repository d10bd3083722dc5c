"""A run's saved weights in polar coordinates around its last ones."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from torch import nn

from densevit.analysis import plotting
from densevit.analysis.common import NotApplicable, Result, squared_norm
from densevit.checkpoints.filling import match_state
from densevit.checkpoints.reading import Source, State, read_checkpoint, weights_in
from densevit.console import Progress

KEEP_ALL = "Train with --cfg-options default_hooks.checkpoint.max_keep_ckpts=-1 and a short interval."


def trajectory(model: nn.Module, checkpoints: Sequence[Source]) -> Result:
    """The `radius` and `angle` of each checkpoint, given in order. Three are held at a time."""
    last = _parameters(model, checkpoints[-1])

    def offset(source: Source) -> State:
        return {name: value.double() - last[name] for name, value in _parameters(model, source).items()}

    first = offset(checkpoints[0])
    if not (start := math.sqrt(squared_norm(first.values()))):
        raise NotApplicable("The first checkpoint has the same weights as the last.")
    radii, angles = [], []
    for source in Progress(checkpoints, "checkpoint"):
        now = offset(source)
        length = math.sqrt(squared_norm(now.values()))
        along = sum((now[name] * first[name]).sum().item() for name in first)
        radii.append(length / start)
        angles.append(math.acos(max(-1, min(1, along / (length * start)))) if length else 0.0)
    return dict(checkpoints=[Path(source).name for source in checkpoints], radius=radii, angle=angles)


def checkpoints_beside(weights: Source) -> list[Path]:
    """Those of the run that left `weights` in its work folder."""
    path = Path(weights).expanduser()
    names = (re.fullmatch(r"(iter|epoch)_(\d+)\.pth", file.name) for file in path.parent.glob("*.pth"))
    saved = sorted((int(name[2]), path.with_name(name[0])) for name in names if name and path.is_file())
    if len(saved) < 3:
        raise NotApplicable(
            f"It needs a whole run's checkpoints, three or more, beside the weights. {KEEP_ALL}"
        )
    if saved[0][0] > saved[1][0] - saved[0][0]:
        raise NotApplicable(f"The run's checkpoints before {saved[0][1].name} are gone. {KEEP_ALL}")
    return [file for _, file in saved]


def _parameters(model: nn.Module, source: Source) -> State:
    checkpoint = read_checkpoint(source)
    # EMAHook saves the average as the model, and the optimiser's own weights under this key.
    found = match_state(model, weights_in(checkpoint.get("ema_state_dict", checkpoint)))
    if fault := found.fault():
        raise NotApplicable(f"The weights in {source} do not fit: {fault}.")
    return {name: found.given[name] for name, _ in model.named_parameters() if name in found.given}


def draw(results: Mapping[str, Result]) -> Figure:
    figure = plotting.overlay(results, "angle", "radius", ".-", projection="polar")
    widest = max(angle for result in results.values() for angle in result["angle"])
    figure.axes[0].set(thetamin=0, thetamax=180 if widest > math.pi / 2 else 90)
    figure.set_layout_engine("constrained", h_pad=0.25)  # the layout overlooks the radii's labels
    return figure
