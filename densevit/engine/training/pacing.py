"""Times a few steps, to say how long a run takes or to fit it into `--minutes`.

The length is settled before the first real step, and goes into the config. From there on the run is an
ordinary one, which resumes exactly.
"""

import time
from bisect import bisect
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from copy import copy
from dataclasses import dataclass, field, replace
from math import ceil, isfinite
from typing import Any

import torch
from mmengine import Config
from mmengine.dist import all_gather_object

from densevit.adapt.schedule import VALIDATIONS, set_length
from densevit.console import quiet, say, warn
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import Batch
from densevit.engine.evaluation import Evaluation
from densevit.engine.step import TrainStep
from densevit.engine.training.head_start import HeadStart
from densevit.errors import UserError, require_count

FEWEST_STEPS, FEWEST_VAL_BATCHES = 10, 20
MOST_MINUTES = 10**5
VALIDATION_SHARE = 0.08  # of the time; a single validation may take twice that, and is thinned beyond it
MOST_VALIDATION_SHARE = 0.3  # beyond this, it is thinned to fewer than FEWEST_VAL_BATCHES
_SPARE_SHARE, _SPARE_SECONDS = 0.02, 6  # for imports that came before the clock, and for the last files
_SAVED_BYTES_A_SECOND = 2**28


@dataclass(frozen=True)
class Budget:
    """`minutes` count from `began`, by `time.monotonic`. None only asks how long the run will take."""

    minutes: float | None = None
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        minutes = self.minutes
        if minutes is not None and not (
            isinstance(minutes, int | float) and isfinite(minutes) and 0 < minutes <= MOST_MINUTES
        ):
            raise UserError(f"--minutes takes a number above 0 and up to {MOST_MINUTES:,}, not {minutes!r}.")

    def seconds_left(self) -> float:
        assert self.minutes
        whole = 60 * self.minutes * (1 - _SPARE_SHARE) - _SPARE_SECONDS
        return min(all_gather_object(whole - (time.monotonic() - self.began)))


@dataclass(frozen=True)
class Pace:
    """Seconds, on the slowest process."""

    step: float
    validation: float
    saving: float
    head_start: Callable[[int], float] = lambda steps: 0.0  # for a run of so many steps

    @classmethod
    def measure(
        cls,
        step: TrainStep,
        loader: StepLoader,
        validation: Evaluation | None,
        head_start: HeadStart | None,
        budget: Budget,
    ) -> "Pace":
        """`step` and `loader` are used up. The model stays as it is."""
        patience = min(max(3.0, 0.6 * (budget.minutes or 0)), 30)
        saved = 4 * sum(each.nbytes for each in step.model.parameters())  # with moments and best.pth
        checking = _time_validation(validation, patience) if validation else 0.0
        with closing(loader.take(10**9)) as batches:
            pace = cls(_time_steps(step, batches, patience), checking, 0.5 + saved / _SAVED_BYTES_A_SECOND)
            return replace(pace, head_start=_time_head_start(head_start, batches)) if head_start else pace

    def training(self, steps: int) -> float:
        return steps * self.step + self.head_start(steps)

    def announce(self, steps: int, validations: int) -> None:
        seconds = self.training(steps) + validations * (self.validation + self.saving)
        say(
            f"The {steps:,} steps will take about {_duration(seconds)} here. --minutes M fits the run into M."
        )

    def fit(self, config: Config, budget: Budget, val_batches: int) -> None:
        """Writes the schedule that fills the time into the config, and `time_limit`, which says so."""
        left = budget.seconds_left()
        allowed = VALIDATION_SHARE * max(left, 1)
        every = max(1, min(ceil(self.validation / (2 * allowed)), val_batches // FEWEST_VAL_BATCHES))
        every = max(every, min(ceil(self.validation / (MOST_VALIDATION_SHARE * max(left, 1))), val_batches))
        taken = ceil(val_batches / every)
        each = self.validation * taken / max(val_batches, 1) + self.saving
        validations = min(max(1, int(allowed / each)), VALIDATIONS)
        steps = bisect(range(1, 10**9), left - validations * each, key=self.training)
        steps = min(all_gather_object(steps))
        if steps < FEWEST_STEPS:
            steps = FEWEST_STEPS
            over = self.training(steps) + validations * each - left
            warn(f"Even the fewest steps, {steps}, overrun --minutes here, by about {_duration(over)}.")
        set_length(config, steps, ceil(steps / validations))
        config.time_limit = dict(minutes=budget.minutes, val_every=every)
        say(
            f"To end within {_duration(60 * (budget.minutes or 0))}, the run has {steps:,} steps of "
            f"{self.step:.2g} s and {validations} validation{'s' * (validations > 1)}."
        )
        if every > 1:
            say(f"To save time, validation takes {taken:,} of {val_batches:,} batches.")


def keep_schedule(config: Config, stored: Mapping[str, Any], minutes: float | None) -> None:
    """Gives a resumed run the schedule that was fitted when it began, if there was one."""
    limit = stored.get("time_limit") or {}
    if minutes not in (None, limit.get("minutes")):
        began = f"with --minutes {limit['minutes']:g}" if limit else "without --minutes"
        raise UserError(
            f"This run began {began}, and keeps its schedule. Resume it without --minutes, or start a new "
            "run from its weights with --pretrained."
        )
    if limit:
        lengths = (require_count(key, stored["train_cfg"].get(key)) for key in ("max_iters", "val_interval"))
        set_length(config, *lengths)
        config.time_limit = dict(limit)


def _time_steps(step: TrainStep, batches: Iterator[list[Batch]], patience: float) -> float:
    for group in step.optimizer.param_groups:
        group["lr"] = 0.0
    step.model.train()
    buffers = {buffer: buffer.clone() for buffer in step.model.buffers()}
    # A GPU's first steps choose kernels and record graphs, while the loader runs ahead.
    warm_up, stint = (32, 8) if step.device.type == "cuda" else (1, 1)
    times: list[float] = []
    while not times or max(all_gather_object(times[-1] - times[0])) < patience:
        for _ in range(stint if times else warm_up):
            skipped = step(next(batches))["skipped"]
        skipped.item()  # waits for the device
        times.append(time.monotonic())
    with torch.no_grad():
        for buffer, value in buffers.items():
            buffer.copy_(value)
    return max(all_gather_object((times[-1] - times[0]) / (len(times) - 1) / stint))


def _time_head_start(head_start: HeadStart, batches: Iterator[list[Batch]]) -> Callable[[int], float]:
    head_start.keep(next(batches)[0])
    began = time.monotonic()
    for _ in range(3):
        head_start.keep(next(batches)[0])
    keeping = (time.monotonic() - began) / 3
    with head_start.stepping(0) as (step, kept):
        each = _time_steps(step, kept, 1.0)
    return lambda steps: keeping * head_start.batches(steps) + each * head_start.steps(steps)


def _time_validation(validation: Evaluation, patience: float) -> float:
    """From the batches after the first, which pays for starting up. A slow CPU stops after `patience`."""
    times: list[float] = []
    trial, count = copy(validation), len(validation.dataloader)
    on_gpu = trial.device.type == "cuda"
    trial.every = ceil(count / (32 if on_gpu else 4))

    def clock(name: str, **unused: Any) -> None:
        if name == ("after_val_iter" if times else "before_val_iter"):
            times.append(time.monotonic())
            trial.is_cut_short = not on_gpu and max(all_gather_object(times[-1] - times[0])) > patience

    trial.call_hook = clock
    with quiet():
        trial.run()
    steady = times[1:] if len(times) > 2 else times
    return max(all_gather_object(count * (steady[-1] - steady[0]) / (len(steady) - 1)))


def _duration(seconds: float) -> str:
    amount, unit = next(
        (seconds / size, unit)
        for size, unit in ((3600, "hours"), (60, "minutes"), (1, "seconds"))
        if seconds >= 2 * size or size == 1
    )
    return f"{float(f'{amount:.2g}'):g} {unit}"
