"""Loads the batches of optimiser steps: the same ones with any number of workers, from any step on."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from densevit.engine.batches.batch_plan import BatchPlan
from densevit.engine.batches.order import PASS, SAMPLE, order_for, reseed, seed_for
from densevit.engine.batches.workers import opened
from densevit.engine.hardware.device import map_tensors


@dataclass
class Batch:
    """Collated samples, and the seed of the pass that runs them."""

    data: Any
    seed: int | None = None

    def pin_memory(self) -> "Batch":
        """Called by the DataLoader, which by itself would miss the tensors inside data samples."""
        return Batch(map_tensors(torch.Tensor.pin_memory, self.data), self.seed)


@dataclass
class SeededBatches:
    """A data set whose keys are (position in the run, indices), and whose items are whole batches."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch:
        position, indices = key
        samples = []
        for offset, index in enumerate(indices):
            reseed(seed_for(self.seed, SAMPLE, position + offset))
            samples.append(self.dataset[index])
        return Batch(self.collate(samples), seed_for(self.seed, PASS, position))


class StepLoader:
    """Stands in for the training DataLoader, `source`. Its length is an epoch's number of steps."""

    def __init__(
        self, source: DataLoader, plan: BatchPlan, rank: int, seed: int, first_step: int, device: torch.device
    ) -> None:
        self.dataset = source.dataset
        self.plan = plan
        self.order = order_for(source, plan, rank, seed)
        self.batches = SeededBatches(source.dataset, source.collate_fn, seed)
        self.keys = (
            (first_step * plan.total + (number * plan.processes + rank) * plan.size, indices)
            for number, indices in enumerate(self.order.batches(first_step))
        )
        self.options: dict[str, Any] = dict(
            num_workers=source.num_workers,
            prefetch_factor=source.prefetch_factor,
            worker_init_fn=source.worker_init_fn,
            pin_memory=device.type == "cuda",
        )

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def take(self, steps: int) -> Generator[list[Batch], None, None]:
        """The passes of each of the next `steps` steps, from a new set of workers."""
        keys = islice(self.keys, steps * self.plan.passes)
        with opened(DataLoader(self.batches, None, sampler=keys, **self.options)) as batches:  # type: ignore[arg-type]
            for _ in range(steps):
                yield list(islice(batches, self.plan.passes))
