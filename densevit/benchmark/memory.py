"""Peak memory, and the activations that autograd keeps. All sizes are in bytes."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from densevit.benchmark.operations import Work
from densevit.benchmark.profiling import record


def peak_memory(work: Work, device: torch.device | str = "cpu") -> int:
    """The most that torch's allocator holds during `work`, above what it held before."""
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    return recorded_peak(record(work, on_gpu=False))


def held_by_graphs() -> int:
    """CUDA graphs keep their memory from one replay to the next, so `peak_memory` does not see it."""
    return sum(part["total_size"] for part in torch.cuda.memory_snapshot() if any(part["segment_pool_id"]))


def recorded_peak(events: list[Any]) -> int:
    """The peak on a CPU, from the events that `record` gave."""
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def saved_activations(forward: Work, weights: Iterable[Tensor] = ()) -> int:
    """What `forward` keeps for the backward pass, bar `weights`."""
    saved: list[Tensor] = []

    def keep(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    weights = list(weights)
    return held_by(saved + weights) - held_by(weights)


def held_by(tensors: Iterable[Tensor]) -> int:
    """The size of the tensors' storages, each counted once."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
