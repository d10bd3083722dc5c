"""Compares a graph's outputs in a runtime with torch's."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError, first_line
from densevit.inference.export.networks import Network
from densevit.runtimes import sessions

Shape = tuple[int, int, int]  # batch, height, width
Outputs = Mapping[str, np.ndarray]

TOLERANCE = 1e-3  # of an output's largest value; for labels, the share that may fall the other way in a tie
# Detectors choose among thousands of candidates, where a near tie puts another object among the last.
OTHER_OBJECTS = 0.03
TRIES = 3  # a near tie among RF-DETR's proposals moves all its objects a little, so another image is tried


class ExportError(Exception):
    """The network did not export, or its graph computes something else."""


class Probes:
    """Made-up images of some `shapes`, and what the network gives for them in torch."""

    def __init__(self, network: Network, shapes: Sequence[Shape]) -> None:
        self.network, self.shapes = network, shapes
        self.example = cache(self._example)

    def _example(self, shape: Shape, seed: int) -> tuple[Tensor, Outputs]:
        """Noise on large patches of colour: plain noise averages out, and would hide wrong pooling."""
        (batch, *size), generator = shape, torch.Generator().manual_seed(seed)
        patches = F.interpolate(torch.rand(batch, self.network.channels, 5, 5, generator=generator), size)
        images = 205 * patches + 50 * torch.rand(patches.shape, generator=generator)
        try:
            with torch.no_grad():
                return images, {name: x.numpy() for name, x in self.network(images).items()}
        except (UserError, RuntimeError) as error:
            raise ExportError(first_line(error)[:300]) from error

    def check(self, runtime: str, path: Path) -> float:
        """The largest difference of the file's outputs in a runtime."""
        try:
            session = sessions.start(runtime, str(path))
            return max(self._check_shape(session, shape) for shape in self.shapes)
        except ExportError:
            raise
        except Exception as error:  # the runtimes' errors share no base class
            raise ExportError(f"{runtime} failed ({sessions.reason(error)})") from error

    def _check_shape(self, session: sessions.Session, shape: Shape) -> float:
        for seed in range(TRIES if "boxes" in self.example(shape, 0)[1] else 1):
            images, wanted = self.example(shape, seed)
            found = differences(session(images.numpy()), wanted)
            if not (wrong := [name for name, difference in found.items() if not difference <= TOLERANCE]):
                return max(found.values())
        raise ExportError(f"at {shape[1]}x{shape[2]}, its output {wrong[0]} differs from torch's")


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
