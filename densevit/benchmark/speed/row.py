"""What a row of the speed table is."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from mmengine import Config

from densevit.benchmark.measurement import Figures
from densevit.benchmark.setting import Setting
from densevit.errors import UserError

TOLERANCE = 1e-3  # between float32 outputs


@dataclass(frozen=True)
class Row:
    """`run` returns `work`, a description, and `sides`: the figures of "ours", "peer" and any others.

    Args:
        gpu, cpu: The least ratio of the peer's time to ours.
        at_most: The largest ratio of a figure of ours to the peer's.
        synchronisations: The most that ours may have.
    """

    name: str
    run: Callable[["Trial"], Figures]
    gpu: float | None = None
    cpu: float | None = None
    at_most: Mapping[str, float] = field(default_factory=dict)
    synchronisations: int | None = None


@dataclass(frozen=True)
class Trial:
    """What a row is run with. `peers` are the user's configs, by task."""

    setting: Setting
    peers: Mapping[str, Config]
    counts: Collection[str]

    def batch(self, batches: tuple[int, int]) -> int:
        """From the batches on a GPU and on a CPU, where 0 means that it would not fit."""
        images = batches[not self.setting.on_gpu]
        if self.setting.small:
            return min(images or 2, 2)
        if not images:
            raise NotRun(f"a batch of {batches[0]} needs a CUDA device")
        return images


class NotRun(Exception):
    """Says why this machine cannot run a row."""


def within_tolerance(error: float) -> float:
    """Timing a different function would mean nothing."""
    if not error <= TOLERANCE:
        raise UserError(
            f"the outputs differ from the peer's by {error:.1e}, where {TOLERANCE:.0e} is allowed"
        )
    return error
