"""Watches the steps' results: logs them, and notices skipped steps and a request to stop."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, distributed

from densevit.console import log_to_file, warn
from densevit.engine.progress import LONGEST_SILENCE, Means, Pace, describe
from densevit.engine.training.history import scalars
from densevit.engine.training.readout import Readout
from densevit.errors import UserError

if TYPE_CHECKING:
    from densevit.engine.training.loop import TrainLoop

# fp16 may rightly skip 16 steps in a row at the start, while its loss scale falls from 2^16.
MOST_SKIPS = 20
GPU_DELAY = 2


class Monitor:
    def __init__(self, loop: "TrainLoop", interval: int) -> None:
        self.loop = loop
        # A short run still gets a curve.
        self.interval = max(1, min(interval, loop.max_iters // 20))
        self.readout = Readout(GPU_DELAY if loop.step.device.type == "cuda" else 0)
        self.pace = Pace(loop.iter, loop.max_iters)
        self.means = Means()
        self.latest: dict[str, float] = {}
        self.skips_in_a_row = 0
        self.stop_signal = 0  # the same on all processes

    def watch(self, values: dict[str, Tensor]) -> dict[str, float]:
        """Takes a step's values on the device, and returns the latest that have reached the host."""
        loop, pace = self.loop, self.pace
        if loop.step.ddp:
            values["stop"] = torch.full((), float(loop.stop.number), device=loop.step.device)
            distributed.all_reduce(values["stop"], distributed.ReduceOp.MAX)
        else:
            self.stop_signal = loop.stop.number
        pace.advance()
        is_last = pace.done == pace.total
        for row in self.readout.exchange(values, flush=is_last):
            self._receive(row)
        is_due = is_last or pace.done % self.interval == 0
        if is_due:
            self._log()
        if self.latest and (is_due or pace.done == pace.start + 1 or pace.is_silent_for(LONGEST_SILENCE)):
            epoch = f"epoch {loop.epoch + 1}/{loop.max_epochs}  " if loop.by_epoch else ""
            loss = loop.history.train[-1].get("loss") if is_due else None
            pace.say(f"{epoch}step", f"loss {loss or self.latest['loss']:.4f}  lr {self._rate():.2e}  ")
        return self.latest

    def _receive(self, row: dict[str, float]) -> None:
        self.stop_signal = int(row.pop("stop", 0)) or self.stop_signal
        self.means.add({"skipped": row["skipped"]})
        if not row.pop("skipped"):
            self.skips_in_a_row = 0
            self.latest = row
            self.means.add(row)
            return
        self.skips_in_a_row += 1
        step = self.loop.step
        if self.skips_in_a_row >= min(MOST_SKIPS, self.pace.total):
            raise UserError(
                f"{self.skips_in_a_row} steps in a row had a loss or gradients that are not finite, and were "
                "skipped. Check the labels, lower the learning rate, or try --precision fp32. The "
                "checkpoints hold no such step."
            )
        if self.skips_in_a_row == 1 and step.precision != "fp16":  # fp16 finds its loss scale by overflowing
            number = self.pace.done - len(self.readout.pending)
            warn(f"Skipped step {number}: its loss or gradients are not finite.")

    def _log(self) -> None:
        runner, step = self.loop.runner, self.pace.done
        row = scalars(self.means.take()) | {"lr": self._rate()}
        if row["lr"] == 0 and step < self.pace.total:
            warn("The learning rate is 0, so nothing is learnt. Check param_scheduler against train_cfg.")
        self.loop.history.train.append(dict(row, step=step))
        runner.visualizer.add_scalars(row, step=step)
        log_to_file(f"step {step}  {describe(row)}")
        runner.message_hub.log_scalars.clear()  # each update copies a scalar's whole past

    def _rate(self) -> float:
        """The rate before any multiplier."""
        return next(iter(self.loop.step.optim_wrapper.get_lr().values()))[0]
