"""Watches the steps' results: logs them, and notices skipped steps and a request to stop."""

from collections import defaultdict
from statistics import fmean
from typing import Any

import torch
from mmengine.visualization import Visualizer
from torch import Tensor, distributed

from densevit.configure.parts import as_list
from densevit.console import Progress, log_to_file, warn
from densevit.engine.step import TrainStep
from densevit.engine.training.delayed_scalars import DelayedScalars
from densevit.engine.training.history import describe, scalars, with_portable_names
from densevit.engine.training.state import TrainState
from densevit.engine.training.stopping import StopRequest
from densevit.errors import UserError

MOST_SKIPS = 20
GPU_DELAY = 2
# However slow the steps and however long the log interval, a line appears after this many seconds.
LONGEST_SILENCE = 60


def check_schedule(schedulers: Any, state: TrainState) -> None:
    """Refuses a decay to a rate of 0 that leaves more than a twentieth of the run."""

    def share(each: Any) -> float:
        return each.end / (state.max_epochs if each.by_epoch else state.max_iters * state.stride)

    rates = [each for each in as_list(schedulers) if getattr(each, "param_name", None) == "lr"]
    if rates and share(last := max(reversed(rates), key=share)) < 0.95:
        floors = [getattr(last, key, None) for key in ("eta_min", "eta_min_ratio", "end_factor")]
        has_fallen = getattr(last, "T_max", 0) in (0, last.end - last.begin)
        if 0 in floors and not any(floors) and has_fallen:
            raise UserError(
                f"param_scheduler lowers the learning rate to 0 after {share(last):.0%} of the run. "
                "Raise its last `end`, and any `T_max`, to the length in train_cfg."
            )


class Monitor:
    def __init__(
        self, state: TrainState, step: TrainStep, stop: StopRequest, visualizer: Visualizer, interval: int
    ) -> None:
        self.state, self.step, self.stop, self.visualizer = state, step, stop, visualizer
        # A short run still gets a curve.
        self.interval = max(1, min(interval, state.max_iters // 20))
        self.delayed = DelayedScalars(GPU_DELAY if step.device.type == "cuda" else 0)
        self.first = state.iter + 1
        self.restart_clock(state.iter)
        self.unlogged: dict[str, list[float]] = defaultdict(list)
        self.latest: dict[str, float] = {}
        self.skips_in_a_row = 0
        self.stop_signal = 0  # the same on all processes

    def add(self, **values: float) -> None:
        """Values whose means go into the next line of the log."""
        for name, value in values.items():
            self.unlogged[name].append(value)

    def watch(self, values: dict[str, Tensor]) -> None:
        """Takes the current step's values on the device. `latest` has the newest that reached the host."""
        state, number = self.state, self.state.iter + 1
        if self.step.ddp:
            values = dict(values, stop=torch.full((), float(self.stop.number), device=self.step.device))
            distributed.all_reduce(values["stop"], distributed.ReduceOp.MAX)
        else:
            self.stop_signal = self.stop.number
        is_last = number == state.max_iters
        for row in self.delayed.exchange(values, flush=is_last):
            self._receive(row)
        is_due = is_last or number % self.interval == 0
        shown = self.latest | (self._log(number) if is_due else {})
        self.progress.desc = f"epoch {state.epoch + 1}/{state.max_epochs}  step" if state.by_epoch else "step"
        if "loss" in shown:
            self.progress.postfix = f"loss {shown['loss']:.4f}  lr {self._rate():.2e}"
        self.progress.advance(show=is_due or number == self.first)
        if number == self.first:  # it paid for start-up, so it says little about the time left
            self.restart_clock(number)

    def restart_clock(self, step: int) -> None:
        self.progress = Progress(None, "step", LONGEST_SILENCE, initial=step, total=self.state.max_iters)

    def _receive(self, row: dict[str, float]) -> None:
        self.stop_signal = int(row.pop("stop", 0)) or self.stop_signal
        self.add(skipped=row["skipped"])
        if not row.pop("skipped"):
            self.skips_in_a_row = 0
            self.latest = row
            self.add(**row)
            return
        self.skips_in_a_row += 1
        if self.skips_in_a_row >= min(MOST_SKIPS, self.state.max_iters):
            raise UserError(
                f"{self.skips_in_a_row} steps in a row had a loss or gradients that are not finite, and were "
                "skipped. Check the labels, lower the learning rate, or try --precision fp32. The "
                "checkpoints hold no such step."
            )
        if self.skips_in_a_row == 1 and self.step.precision != "fp16":  # which tries larger loss scales
            number = self.state.iter + 1 - len(self.delayed.pending)
            warn(f"Skipped step {number}: its loss or gradients are not finite.")

    def _log(self, number: int) -> dict[str, float]:
        row = scalars({name: fmean(values) for name, values in self.unlogged.items()}) | {"lr": self._rate()}
        self.unlogged.clear()
        if row["lr"] == 0 and number < self.state.max_iters:
            warn("The learning rate is 0, so nothing is learnt. Check param_scheduler against train_cfg.")
        self.state.history.train.append(dict(row, step=number))
        self.visualizer.add_scalars(with_portable_names(row), step=number)
        log_to_file(f"step {number}  {describe(row)}")
        return row

    def _rate(self) -> float:
        """The rate before any multiplier."""
        return next(iter(self.step.optim_wrapper.get_lr().values()))[0]
