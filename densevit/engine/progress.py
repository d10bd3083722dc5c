"""Says how far a run has come, and how long it has left."""

import time
from collections import defaultdict
from datetime import timedelta
from statistics import fmean

from densevit.console import say

# However slow the steps and however long the log interval, a line appears this often.
LONGEST_SILENCE = 60


class Pace:
    """Counts up to `total`."""

    def __init__(self, done: int, total: int) -> None:
        self.done = self.start = done
        self.total = total
        self.mark()
        self.first_ended = self.marked_at

    def mark(self) -> None:
        """The speed that `say` gives next counts from here."""
        self.marked, self.marked_at = self.done, time.monotonic()

    def advance(self) -> None:
        self.done += 1
        if self.done == self.start + 1:
            self.first_ended = time.monotonic()

    def is_silent_for(self, seconds: float) -> bool:
        return time.monotonic() - self.marked_at > seconds

    def say(self, unit: str, details: str = "") -> None:
        """The time left counts validation in, and the first unit out: that one pays for start-up."""
        now, later = time.monotonic(), self.done - self.start - 1
        recent = (now - self.marked_at) / (self.done - self.marked)
        average = (now - self.first_ended) / later if later else recent
        left = timedelta(seconds=round(average * (self.total - self.done)))
        say(f"{unit} {self.done}/{self.total}  {details}{recent:.2f} s each  {left} left")
        self.mark()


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
