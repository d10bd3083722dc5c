"""Loads batches in worker processes: how many there are, how they fail, and when they end."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info
from torch.utils.data._utils.signal_handling import _remove_worker_pids, _set_worker_pids

from densevit.console import log_to_file
from densevit.engine.allocator import keep_freed_memory
from densevit.engine.batches.order import PASS, SAMPLE, reseed, seed_for
from densevit.engine.batches.sharing import consolidated
from densevit.engine.hardware.device import map_tensors
from densevit.engine.hardware.distributed import cores_per_process
from densevit.errors import UserError

MOST_WORKERS = 16


class LoadingError(UserError):
    """A batch could not be loaded. The model is between two steps, and as sound as it was."""


@dataclass
class Batch:
    """Collated samples, and the seed of the pass that runs them."""

    data: Any
    seed: int | None = None

    def pin_memory(self) -> "Batch":
        """Called by the DataLoader, which by itself would miss the tensors inside data samples."""
        return Batch(map_tensors(torch.Tensor.pin_memory, self.data), self.seed)


@dataclass
class _Failure:
    """Travels as a value, since torch would mix a worker's traceback into an exception's message."""

    message: str
    traceback: str


@dataclass
class _Batches:
    """A data set whose keys are (position in the run, indices), and whose items are whole batches."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int | None

    def __getitem__(self, key: tuple[int, list[int]]) -> Batch | _Failure:
        position, indices = key
        samples = []
        for offset, index in enumerate(indices):
            if self.seed is not None:
                reseed(seed_for(self.seed, SAMPLE, position + offset))
            try:
                samples.append(self.dataset[index])
            except Exception as error:  # a pipeline can raise anything
                return _Failure(self._describe(index, error), traceback.format_exc())
        data = self.collate(samples)
        if get_worker_info():
            try:
                data = consolidated(data)
            except RuntimeError as error:
                remedy = "Enlarge /dev/shm (Docker's --shm-size), or lower the loader's num_workers."
                return _Failure(f"Could not share a batch ({error}). {remedy}", traceback.format_exc())
        return Batch(data, None if self.seed is None else seed_for(self.seed, PASS, position))

    def _describe(self, index: int, error: Exception) -> str:
        if isinstance(error, UserError):
            return str(error)
        name = f"sample {index}"
        with suppress(AttributeError, LookupError):
            name = self.dataset.get_data_info(index)["img_path"]
        return f"Could not load {name} ({type(error).__name__}: {error}). The log has the traceback."


def load_batches(
    source: DataLoader, keys: Iterable[tuple[int, list[int]]], device: torch.device, seed: int | None = None
) -> Generator[Batch, None, None]:
    """A batch for each (position in the run, indices), from new workers that end with the generator."""
    loader: Any = DataLoader(
        _Batches(source.dataset, source.collate_fn, seed),  # type: ignore[arg-type]
        batch_size=None,
        sampler=keys,
        num_workers=source.num_workers,
        prefetch_factor=source.prefetch_factor,
        worker_init_fn=partial(_start_worker, source.worker_init_fn),
        pin_memory=device.type == "cuda",
    )
    for batch in _watched(iter(loader)) if loader.num_workers else loader:
        if isinstance(batch, _Failure):
            log_to_file(batch.traceback)
            raise LoadingError(batch.message)
        yield batch


def _watched(batches: Any) -> Generator[Any, None, None]:
    """Notices a dead worker only while it waits. torch would raise at once, in the middle of an update."""
    workers, key = batches._workers, id(batches)
    _remove_worker_pids(key)
    batches._worker_pids_set = False
    try:
        while True:
            _set_worker_pids(key, tuple(worker.pid for worker in workers))
            try:
                if any(worker.exitcode for worker in workers):
                    break
                batch = next(batches, None)
            except (RuntimeError, OSError, EOFError):
                if not wait([worker.sentinel for worker in workers], timeout=1):
                    raise
                break
            finally:
                _remove_worker_pids(key)
            if batch is None:
                return
            yield batch
        batches._shutdown = True  # an orderly end would wait for a batch that is half sent
        for worker in workers:
            worker.kill()
        raise LoadingError(
            "A data loader's worker died, most often for want of memory or of room in /dev/shm. "
            "Lower the loader's num_workers."
        )
    finally:
        batches._shutdown_workers()


def with_workers(options: Mapping[str, Any], workers: int) -> dict[str, Any]:
    """A loader's config for that many workers. torch refuses some options without any."""
    prefetch = options.get("prefetch_factor") if workers else None
    return dict(options, num_workers=workers, persistent_workers=False, prefetch_factor=prefetch)


def count_workers(configured: int, passes: int, device: torch.device) -> int:
    """A config's workers feed one batch a step. A GPU that takes more gets more, cores allowing."""
    wanted = max(configured, min(configured * passes, MOST_WORKERS)) if device.type == "cuda" else configured
    return min(wanted, cores_per_process())


def _start_worker(configured: Callable[[int], None] | None, worker: int) -> None:
    # Schedulers signal every process of a job, and the run needs its workers to finish the step.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    keep_freed_memory()
    if configured:
        configured(worker)


def _end_with_parent() -> None:
    """torch's own watch leaves a killed run's workers stuck on a full pipe, with the work folder's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
