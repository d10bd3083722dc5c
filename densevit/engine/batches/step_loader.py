"""Loads the batches of optimiser steps: the same ones with any number of workers, from any step on."""

from collections.abc import Generator
from contextlib import closing
from itertools import islice

import torch
from torch.utils.data import DataLoader

from densevit.engine.batches.batch_plan import BatchPlan
from densevit.engine.batches.order import order_for
from densevit.engine.batches.workers import Batch, load_batches


class StepLoader:
    """Stands in for the training DataLoader, `source`. Its length is an epoch's number of steps."""

    def __init__(
        self, source: DataLoader, plan: BatchPlan, rank: int, seed: int, first_step: int, device: torch.device
    ) -> None:
        self.source, self.plan, self.seed, self.device = source, plan, seed, device
        self.dataset = source.dataset
        self.order = order_for(source, plan, rank, seed)
        self.keys = (
            (first_step * plan.total + (number * plan.processes + rank) * plan.size, indices)
            for number, indices in enumerate(self.order.batches(first_step))
        )

    def __len__(self) -> int:
        return self.order.steps_per_epoch

    def take(self, steps: int) -> Generator[list[Batch], None, None]:
        """The passes of each of the next `steps` steps, from a new set of workers."""
        keys = islice(self.keys, steps * self.plan.passes)
        with closing(load_batches(self.source, keys, self.device, self.seed)) as batches:
            for _ in range(steps):
                yield list(islice(batches, self.plan.passes))
