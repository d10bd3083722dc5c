"""Says how far a run has come, and how long it has left."""

import time
from collections import defaultdict
from datetime import timedelta
from statistics import fmean

from mmengine.logging import print_log

# However slow the steps and however long the log interval, a line appears this often.
LONGEST_SILENCE = 60


class Pace:
    """Counts up to `total`. The first unit is left out of the estimate: it pays for start-up."""

    def __init__(self, done: int, total: int) -> None:
        self.done = self.base = self.start = done
        self.total = total
        self.since = self.spoke = time.monotonic()

    def advance(self) -> None:
        self.done += 1
        if self.done == self.start + 2:
            self.base, self.since = self.start + 1, self.ticked
        self.ticked: float = time.monotonic()

    def is_silent_for(self, seconds: float) -> bool:
        return time.monotonic() - self.spoke > seconds

    def say(self, unit: str, details: str = "") -> None:
        self.spoke = time.monotonic()
        each = (self.spoke - self.since) / (self.done - self.base)
        left = timedelta(seconds=round(each * (self.total - self.done)))
        print_log(f"{unit} {self.done}/{self.total}  {details}{each:.2f} s each  {left} left", "current")


class Means:
    """The mean of each value since the last `take`."""

    def __init__(self) -> None:
        self.values: dict[str, list[float]] = defaultdict(list)

    def add(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.values[name].append(value)

    def take(self) -> dict[str, float]:
        means = {name: fmean(values) for name, values in self.values.items()}
        self.values.clear()
        return means


def describe(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())
