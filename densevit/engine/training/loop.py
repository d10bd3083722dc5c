"""The training loop. It counts optimiser steps, whether the schedule is in iterations or in epochs."""

import time
from bisect import bisect
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import torch
from mmengine.dist import barrier
from mmengine.runner import BaseLoop
from mmengine.runner.utils import calc_dynamic_intervals

from densevit.console import say
from densevit.engine.batches.batch_plan import require_count
from densevit.engine.batches.step_loader import Batch, StepLoader
from densevit.engine.progress import describe
from densevit.engine.step import TrainStep
from densevit.engine.training.history import History, is_headline, scalars
from densevit.engine.training.monitor import Monitor
from densevit.engine.training.saving import Saver
from densevit.engine.training.stopping import StopRequest
from densevit.errors import UserError

if TYPE_CHECKING:
    from densevit.engine.runner import Runner


class TrainLoop(BaseLoop):
    """Calls mmengine's hooks as its two loops do, and can begin at any step."""

    def __init__(self, runner: "Runner", loader: StepLoader, step: TrainStep, first_step: int) -> None:
        super().__init__(runner, loader)
        options = runner.cfg.train_cfg
        self.by_epoch, length = _length(options)
        self.max_epochs = length if self.by_epoch else 1
        self.max_iters = length * len(loader) if self.by_epoch else length
        self.epoch_length = len(loader) if self.by_epoch else self.max_iters
        self.iter = first_step
        self.epoch = first_step // self.epoch_length if self.by_epoch else 0
        self.val_begin = options.get("val_begin", 1)
        interval = options.get("val_interval", 1 if self.by_epoch else 1000)
        self.val_interval = require_count("train_cfg.val_interval", interval)
        self.stop_training = False  # for hooks that stop early
        self.step = step
        self.history = History()
        self.stop = StopRequest()
        hooks = runner.cfg.get("default_hooks") or {}
        self.monitor = Monitor(self, (hooks.get("logger") or {}).get("interval", 50))
        self.saver = Saver(self, hooks.get("checkpoint") or {})

    def run(self) -> torch.nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        try:
            with self.stop.listening(), closing(self._batches()) as batches:
                self._finish(batches)
        except SystemExit:
            if self.saver.last:
                say(f"Stopped. --resume continues from {self.saver.last}")
            raise
        runner.call_hook("after_train")
        self._record()
        return runner.model

    def _finish(self, batches: Iterator[list[Batch]]) -> None:
        if self._validates_now() and not any(row["step"] == self.iter for row in self.history.val):
            self._validate()  # the run was stopped in the middle of this one
        first = self.iter
        while self.iter < self.max_iters and not self.stop_training:
            if self.iter == first or self.iter % self.epoch_length == 0:
                self.runner.model.train()
                self.runner.call_hook("before_train_epoch")
            asked = time.monotonic()
            passes = next(batches)
            self.monitor.means.add({"data_time": time.monotonic() - asked})
            self._train(passes)

    def _batches(self) -> Generator[list[Batch], None, None]:
        # A custom hook may change the pipeline between epochs, which only new workers would see.
        span = self.epoch_length if self.runner.cfg.get("custom_hooks") else self.max_iters
        while True:
            yield from self.dataloader.take(span - self.iter % span)

    def _train(self, batches: list[Batch]) -> None:
        runner = self.runner
        where: dict[str, Any] = dict(batch_idx=self.iter % self.epoch_length, data_batch=batches[0].data)
        runner.call_hook("before_train_iter", **where)
        outputs = self.monitor.watch(self.step(batches))
        runner.call_hook("after_train_iter", **where, outputs=outputs)
        self.iter += 1
        if self.iter % self.epoch_length == 0:
            runner.call_hook("after_train_epoch")
            self.epoch += self.by_epoch
        signal = self.monitor.stop_signal
        self.saver.after_step(needed=bool(signal) or self._validates_now() or self.stop_training)
        if signal:
            self._record()
            barrier()  # launchers kill the rest once one process has ended
            raise SystemExit(128 + signal)
        if self._validates_now():
            self._validate()

    def _validates_now(self) -> bool:
        count, inside = divmod(self.iter, self.epoch_length) if self.by_epoch else (self.iter, 0)
        if self.runner.val_loop is None or inside or count < max(self.val_begin, 1):
            return False
        starts, intervals = calc_dynamic_intervals(
            self.val_interval, self.runner.cfg.train_cfg.get("dynamic_intervals")
        )
        return count % intervals[bisect(starts, count + 1) - 1] == 0 or self.iter == self.max_iters

    def _validate(self) -> None:
        runner = self.runner
        if self.step.ddp:
            self.step.statistics.share()
            barrier()  # from here a signal ends a process at once, so rank 0 must have saved
        with self.stop.immediate():
            scores = scalars(runner.val_loop.run())
        runner.model.train()
        headline = {name: score for name, score in scores.items() if is_headline(name)}
        say(f"Validation after step {self.iter}: {describe(headline)}")
        runner.visualizer.add_scalars(scores, step=self.iter)
        self.saver.keep_best(scores)
        self.history.val.append(dict(scores, step=self.iter))
        if self.iter < self.max_iters:
            self._record()
        self.monitor.pace.mark()

    def _record(self) -> None:
        if self.runner.rank == 0:
            self.history.write(self.runner.folder.path)
            self.history.draw(self.runner.folder.path)


def _length(options: Mapping[str, Any]) -> tuple[bool, int]:
    """Whether `train_cfg` counts epochs, and how many epochs or steps."""
    kind = options.get("type") or ("EpochBasedTrainLoop" if options.get("by_epoch") else "IterBasedTrainLoop")
    if kind not in ("EpochBasedTrainLoop", "IterBasedTrainLoop"):
        raise UserError(f"train_cfg has the custom loop {kind}. Run this config with mmengine's own Runner.")
    by_epoch = kind == "EpochBasedTrainLoop"
    key, other = ("max_epochs", "max_iters") if by_epoch else ("max_iters", "max_epochs")
    if other in options:
        raise UserError(f"This schedule's length is train_cfg.{key}. Set that in place of {other}.")
    return by_epoch, require_count(f"train_cfg.{key}", options.get(key))
