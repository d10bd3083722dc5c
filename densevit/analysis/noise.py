"""The change in score under noise from one band of frequencies."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import Result, Score, working_copy
from densevit.console import Progress

FREQUENCIES = tuple(tenths / 10 for tenths in range(1, 10))  # in units of pi
HALF_WIDTH = 0.2  # of a band, in radians per pixel


def noise_robustness(
    model: nn.Module,
    score: Score,
    strength: float = 0.7,
    frequencies: Sequence[float] = FREQUENCIES,
    seed: int = 0,
) -> Result:
    """The `clean` score, and its `changes` at the `frequencies`, which are in units of pi.

    The noise is added to the normalised images that `score` passes to the model, first or as `inputs`.
    """

    def add_noise(frequency: float, generator: torch.Generator, _: nn.Module, args: Any, kwargs: Any) -> Any:
        images = args[0] if args else kwargs["inputs"]
        signs = 2 * torch.randint(2, images.shape, generator=generator).to(images) - 1
        noisy = images + band_pass(strength * signs, frequency)
        return ((noisy, *args[1:]), kwargs) if args else (args, dict(kwargs, inputs=noisy))

    model = working_copy(model)
    clean, changes = score(model), []
    for frequency in Progress(frequencies, "noise band"):
        hook = partial(add_noise, frequency * math.pi, torch.Generator().manual_seed(seed))
        with model.register_forward_pre_hook(hook, with_kwargs=True):
            changes.append(score(model) - clean)
    return dict(clean=clean, frequencies=list(frequencies), changes=changes, strength=strength)


def ring(size: Sequence[int], frequency: float) -> Tensor:
    """The band's bins in a centred spectrum: a square ring, stretched if the image is not square."""

    def box(edge: float) -> Tensor:
        reaches = [math.floor(edge * side / (2 * math.pi)) for side in size]
        offsets = [torch.arange(side) - side // 2 for side in size]
        rows, columns = ((-reach <= at) & (at < reach) for reach, at in zip(reaches, offsets, strict=True))
        return rows[:, None] & columns

    return box(frequency + HALF_WIDTH) & ~box(frequency - HALF_WIDTH)


def band_pass(images: Tensor, frequency: float) -> Tensor:
    mask = torch.fft.ifftshift(ring(images.shape[-2:], frequency)).to(images.device)
    return torch.fft.ifft2(torch.fft.fft2(images) * mask).real


def draw(results: Mapping[str, Result]) -> Figure:
    labels = dict(xlabel="frequency of the noise / π", ylabel="change in score, in points")
    return plotting.overlay(results, "frequencies", "changes", "o-", **labels)
