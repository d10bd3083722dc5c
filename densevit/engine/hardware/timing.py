"""Times several functions in turn, so that a machine's changing load falls on all of them alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch

Work = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    median: float
    low: float  # the quartiles
    high: float
    repeats: int

    def __str__(self) -> str:
        spread = f" ±{(self.high - self.low) / 2 / self.median:.0%}" if self.repeats > 1 else ""
        return duration(self.median) + spread


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"


def time_alternately(
    works: Mapping[str, Work], device: torch.device | str = "cpu", repeats: int = 5, warmup: int = 1
) -> dict[str, Timing]:
    """Calls each function `warmup + repeats` times. CUDA is timed by its events."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(warmup + repeats):
        for name, work in works.items():
            seconds[name].append(time_once(work, device))
    timings = {}
    for name, times in seconds.items():
        median, low, high = np.percentile(times[warmup:], [50, 25, 75]).tolist()
        timings[name] = Timing(median, low, high, repeats)
    return timings


def time_once(work: Work, device: torch.device | str) -> float:
    if torch.device(device).type != "cuda":
        began = perf_counter()
        work()
        return perf_counter() - began
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3
