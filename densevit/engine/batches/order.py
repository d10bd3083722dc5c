"""Which samples each step sees. All chance follows from the run's seed and a position in the run."""

import random
from collections.abc import Iterator
from functools import cache
from itertools import count, islice
from math import ceil, floor
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader

from densevit.engine.batches.batch_plan import BatchPlan

# What a seed is for, so that no two uses share one.
ORDER, SAMPLE, PASS = range(3)
# What SharedOrder stands in for.
_SAMPLERS = ("DefaultSampler", "InfiniteSampler", "RepeatedSampler")
_BATCH_SAMPLERS = ("BatchSampler", "AspectRatioBatchSampler")


def seed_for(*position: int) -> int:
    return int(np.random.SeedSequence(position).generate_state(1)[0])


def reseed(seed: int) -> None:
    """Seeds the generators on the CPU."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def order_for(source: DataLoader, plan: BatchPlan, rank: int, seed: int) -> "SharedOrder | SamplerOrder":
    """The order that the samplers of a config's loader ask for."""
    batch_sampler: Any = source.batch_sampler
    if type(batch_sampler).__name__ in _BATCH_SAMPLERS and type(batch_sampler.sampler).__name__ in _SAMPLERS:
        return SharedOrder(batch_sampler, plan, rank, seed)
    return SamplerOrder(batch_sampler, plan)


class SharedOrder:
    """One order for all processes, which take its batches in turn.

    A step therefore sees the same samples on any number of processes, and any epoch can be entered at once.
    An epoch's last step is filled up from the epoch's first samples, so every batch is whole.
    """

    def __init__(self, batch_sampler: Any, plan: BatchPlan, rank: int, seed: int) -> None:
        sampler = batch_sampler.sampler
        self.samples = len(sampler.dataset)
        self.shuffle = sampler.shuffle
        self.repeats = getattr(sampler, "repeats", 1)
        self.plan = plan
        self.rank = rank
        self.seed = seed
        rounding = floor if batch_sampler.drop_last else ceil
        self.steps_per_epoch = max(1, rounding(self.samples / plan.total))

        @cache
        def is_upright(index: int) -> bool:
            info = sampler.dataset.get_data_info(index)
            return info["width"] < info["height"]

        self.group_of = (lambda index: False) if type(batch_sampler) is BatchSampler else is_upright

    def batches(self, step: int) -> Iterator[list[int]]:
        """This process's batches from `step` on, without end."""
        first, done = divmod(step, self.steps_per_epoch)
        everyone = (batch for epoch in count(first) for batch in self._epoch(epoch))
        return islice(
            everyone, done * self.plan.passes * self.plan.processes + self.rank, None, self.plan.processes
        )

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        indices = np.arange(self.samples)
        if self.shuffle:
            np.random.default_rng(seed_for(self.seed, ORDER, epoch)).shuffle(indices)
        groups: tuple[list[int], list[int]] = ([], [])
        for index in np.resize(indices.repeat(self.repeats), self.steps_per_epoch * self.plan.total).tolist():
            group = groups[self.group_of(index)]
            group.append(index)
            if len(group) == self.plan.size:
                yield group.copy()
                group.clear()
        if rest := groups[0] + groups[1]:
            yield rest


class SamplerOrder:
    """The order of any other sampler. To enter it later, its indices are drawn again; no image is read."""

    def __init__(self, batch_sampler: Any, plan: BatchPlan) -> None:
        self.batch_sampler = batch_sampler
        self.passes = plan.passes
        self.steps_per_epoch = ceil(len(batch_sampler) / plan.passes)

    def batches(self, step: int) -> Iterator[list[int]]:
        return islice(self._all(), step * self.passes, None)

    def _all(self) -> Iterator[list[int]]:
        sampler = self.batch_sampler.sampler
        for epoch in count():
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            yield from self.batch_sampler
