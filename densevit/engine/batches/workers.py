"""A loader's worker processes: how many there are, and when they end."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from densevit.engine.hardware.distributed import cores_per_process

MOST_WORKERS = 16


@contextmanager
def opened(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """The loader's batches, from workers that end with the block and not on a signal.

    Schedulers signal every process of a job, and a dead worker would raise before the checkpoint is saved.
    """
    configured = loader.worker_init_fn
    loader.worker_init_fn = partial(_start_worker, configured)
    batches: Any = iter(loader)
    loader.worker_init_fn = configured
    try:
        yield batches
    finally:
        if loader.num_workers:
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
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if configured:
        configured(worker)


def _end_with_parent() -> None:
    """torch's own watch leaves a killed run's workers stuck on a full pipe, with the work folder's lock."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
