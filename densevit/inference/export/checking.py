"""Compares a graph's outputs in a runtime with torch's."""

from collections.abc import Mapping

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn import functional as F

Shape = tuple[int, int, int]  # batch, height, width
Outputs = Mapping[str, np.ndarray]

TOLERANCE = 1e-3  # of an output's largest value; for labels, the share that may fall the other way in a tie
# Detectors choose among thousands of candidates, where a near tie puts another object among the last.
OTHER_OBJECTS = 0.03


def probe_images(shape: Shape, channels: int) -> Tensor:
    """Noise on large patches of colour: plain noise averages out, and would hide wrong pooling."""
    batch, height, width = shape
    generator = torch.Generator().manual_seed(0)
    patches = F.interpolate(torch.rand(batch, channels, 5, 5, generator=generator), (height, width))
    return 205 * patches + 50 * torch.rand(patches.shape, generator=generator)


def differences(found: Outputs, wanted: Outputs) -> dict[str, float]:
    """For each output, the largest as a share of its largest value."""
    if wrong := [name for name in wanted if found[name].shape != wanted[name].shape]:
        return dict.fromkeys(wrong, np.inf)
    if "boxes" in wanted:
        found, wanted = _paired(found, wanted)
    return {name: _difference(found[name], wanted[name]) for name in wanted}


def _difference(found: np.ndarray, wanted: np.ndarray) -> float:
    if wanted.dtype.kind == "i":
        return 0.0 if (found != wanted).sum() <= max(1, TOLERANCE * wanted.size) else np.inf
    return float(np.abs(found - wanted).max() / max(np.abs(wanted).max(), 1e-12))


def _paired(found: Outputs, wanted: Outputs) -> tuple[Outputs, Outputs]:
    """Each wanted object beside the nearest one found in its image, less the few that lie farthest."""
    rows = [np.dstack([side["boxes"], side["scores"], side["labels"]]) for side in (wanted, found)]
    distances = np.nan_to_num([cdist(*image, "cityblock") for image in zip(*rows, strict=True)], nan=np.inf)
    order = distances.min(2).argsort(axis=None, kind="stable")
    images, objects = np.divmod(order[: len(order) - int(OTHER_OBJECTS * len(order))], distances.shape[1])
    partners = distances.argmin(2)[images, objects]
    return (
        {name: array[images, partners] for name, array in found.items()},
        {name: array[images, objects] for name, array in wanted.items()},
    )
