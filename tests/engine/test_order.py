import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.datasets.samplers import AspectRatioBatchSampler
from mmengine.dataset import DefaultSampler
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler

from densevit.data.repeated import RepeatedSampler
from densevit.engine.batches.batch_plan import BatchPlan
from densevit.engine.batches.order import SharedOrder
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import LoadingError, count_workers, load_batches

plans = st.builds(BatchPlan, st.integers(1, 3), st.integers(1, 3), st.integers(1, 3))


class Noisy:
    """Samples that draw from all three generators."""

    def __init__(self, size):
        self.size = size
        self.reads = 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.reads += 1
        return index, random.random(), np.random.rand(), torch.rand(()).item()

    def get_data_info(self, index):
        return dict(width=2 + index % 3, height=3)


def steps(size, plan, first, count, by_shape=False, seed=0, sampler=DefaultSampler):
    """Each step's batches, over all processes."""
    batching = AspectRatioBatchSampler if by_shape else BatchSampler
    batch_sampler = batching(sampler(dataset=Noisy(size), seed=0), plan.size, drop_last=False)
    streams = [SharedOrder(batch_sampler, plan, rank, seed).batches(first) for rank in range(plan.processes)]
    return [[next(stream) for _ in range(plan.passes) for stream in streams] for _ in range(count)]


def loader(dataset, plan, first=0, rank=0, workers=0, sampler=None):
    sampler = sampler or DefaultSampler(dataset, seed=0)
    source = DataLoader(dataset, plan.size, sampler=sampler, num_workers=workers, collate_fn=list)
    return StepLoader(source, plan, rank, 0, first, torch.device("cpu"))


@given(st.integers(1, 40), plans, st.booleans())
def test_an_epoch_is_whole_batches_that_cover_the_data_evenly(size, plan, by_shape):
    batches = [batch for step in steps(size, plan, 0, -(-size // plan.total), by_shape) for batch in step]
    counts = Counter(index for batch in batches for index in batch)
    assert {len(batch) for batch in batches} == {plan.size}
    assert set(counts) == set(range(size))
    assert max(counts.values()) - min(counts.values()) <= 1
    if by_shape:
        assert sum(len({index % 3 == 0 for index in batch}) > 1 for batch in batches) <= 1


@given(st.integers(1, 40), plans, st.integers(0, 30), st.booleans())
def test_the_order_can_be_entered_anywhere_by_any_number_of_processes(size, plan, first, by_shape):
    alone = BatchPlan(plan.size, plan.passes * plan.processes, 1)
    assert steps(size, plan, first, 3, by_shape) == steps(size, alone, 0, first + 3, by_shape)[first:]


def test_epochs_and_seeds_shuffle_differently():
    plan = BatchPlan(20, 1, 1)
    assert len({str(step) for seed in (0, 1) for step in steps(20, plan, 0, 3, seed=seed)}) == 6


def test_repeated_augmentation_draws_each_image_three_times():
    ((batch,),) = steps(12, BatchPlan(12, 1, 1), 0, 1, sampler=RepeatedSampler)
    assert list(Counter(batch).values()) == [3] * 4


@pytest.mark.parametrize("sampler", [None, SequentialSampler(range(7))], ids=["default", "another"])
def test_augmentation_depends_on_the_position_alone(sampler):
    plan = BatchPlan(2, 2, 1)
    whole = list(loader(Noisy(7), plan, sampler=sampler).take(6))
    assert list(loader(Noisy(7), plan, first=3, workers=2, sampler=sampler).take(3)) == whole[3:]
    batches = [batch for step in whole for batch in step]
    draws = [draw for batch in batches for sample in batch.data for draw in sample[1:]]
    assert len(set(draws)) == len(draws)
    assert len({batch.seed for batch in batches}) == len(batches)


def test_step_80000_reads_only_its_own_samples():
    dataset = Noisy(20210)
    list(islice(loader(dataset, BatchPlan(2, 8, 1), first=80000).take(80000), 1))
    assert dataset.reads == 16


@pytest.mark.parametrize(
    ("configured", "passes", "device", "cores", "expected"),
    [
        (4, 8, "cuda", 64, 16),
        (4, 8, "cuda", 6, 6),
        (4, 1, "cuda", 64, 4),
        (0, 8, "cuda", 64, 0),
        (4, 8, "cpu", 2, 2),
    ],
)
def test_workers_suit_the_host(monkeypatch, configured, passes, device, cores, expected):
    monkeypatch.setattr("densevit.engine.batches.workers.cores_per_process", lambda: cores)
    assert count_workers(configured, passes, torch.device(device)) == expected


def test_a_lack_of_shared_memory_is_named(monkeypatch):
    def refuse(size):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", refuse)
    source = DataLoader([torch.zeros(3)], num_workers=1, collate_fn=list)
    with pytest.raises(LoadingError, match=r"No space left.*--shm-size"):
        list(load_batches(source, [(0, [0])], torch.device("cpu")))
