"""Trains the new layers on kept features of the backbone, before the run's first step.

On a CPU such a step takes about a seventh of a whole one's time. It belongs to the starting weights: it
follows from the seed, and no checkpoint lies inside it.
"""

import pickle
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import count
from math import ceil
from typing import Any

import numpy as np
import torch
from mmengine import Config
from torch import Tensor, distributed, nn

from densevit.console import Progress, say
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import Batch
from densevit.engine.hardware.device import autocast, send
from densevit.engine.step import TrainStep
from densevit.errors import UserError, require_count

MOST_STEPS, WARM_UP = 4000, 30
REUSE = 8  # how often a kept batch is seen, while memory lasts
MOST_BYTES = 2**30


class _Kept(nn.Module):
    """Stands in for the backbone."""

    def __init__(self, out_strides: tuple[int, ...]) -> None:
        super().__init__()
        self.out_strides = out_strides
        self.maps: tuple[Tensor, ...] = ()

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.maps


class HeadStart:
    """The config's `head_start` is its number of steps for each of the run's."""

    def __init__(self, config: Config, model: Any, precision: str) -> None:
        if not getattr(model, "reads_any_maps", False):
            raise UserError(
                "head_start is for the models of the configs segmentation and detection. Remove it."
            )
        self.ratio = require_count("head_start", config.head_start)
        self.model, self.optim_wrapper, self.precision = model, config.optim_wrapper, precision
        self.kept: list[tuple[Batch, tuple[Tensor, ...]]] = []
        self.bytes = 0

    def steps(self, run_steps: int) -> int:
        return min(self.ratio * run_steps, MOST_STEPS)

    def batches(self, run_steps: int) -> int:
        """How many are to be kept, going by the size of those so far."""
        return min(ceil(self.steps(run_steps) / REUSE), ceil(MOST_BYTES * len(self.kept) / self.bytes))

    @torch.no_grad()
    def keep(self, batch: Batch) -> None:
        model, device = self.model.eval(), next(self.model.parameters()).device
        images = model.data_preprocessor(send(batch.data, device), True)["inputs"]
        with autocast(device, self.precision):
            maps = model.backbone(model.padded(images))
        self.kept.append((batch, maps))
        self.bytes += sum(each.nbytes for each in maps) + len(pickle.dumps(batch.data))

    @contextmanager
    def stepping(self, seed: int) -> Iterator[tuple[TrainStep, Iterator[list[Batch]]]]:
        """A step that leaves the backbone out, and its batches without end."""
        model, backbone, random = self.model, self.model.backbone, np.random.default_rng(seed)
        model.backbone = stand_in = _Kept(backbone.out_strides)

        def shuffled() -> Iterator[list[Batch]]:
            for index in (index for _ in count() for index in random.permutation(len(self.kept))):
                batch, stand_in.maps = self.kept[index]
                yield [batch]

        try:
            yield TrainStep(model.train(), self.optim_wrapper, self.precision), shuffled()
        finally:
            model.backbone = backbone
            model.train()

    def run(self, loader: StepLoader, run_steps: int) -> None:
        """The rate does not fall: the run's own schedule does that."""
        self.kept, self.bytes, steps = [], 0, self.steps(run_steps)
        say(f"First the new layers learn alone, for {steps:,} quick steps on kept features.")
        with closing(loader.take(10**9)) as batches, Progress(None, "kept batch") as progress:
            while not self.kept or len(self.kept) < self.batches(run_steps):
                for batch in next(batches):
                    self.keep(batch)
                    progress.update()
        with self.stepping(loader.seed) as (step, kept):
            rising = torch.optim.lr_scheduler.LinearLR(step.optimizer, 1 / WARM_UP, total_iters=WARM_UP)
            for _ in Progress(range(steps), "quick step", 20):
                step(next(kept))
                rising.step()
        self.kept.clear()
        if distributed.is_initialized():  # each process has learnt from its own batches
            for tensor in self.model.state_dict().values():
                distributed.broadcast(tensor, 0)
