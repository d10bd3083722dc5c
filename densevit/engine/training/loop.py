"""The training loop. It counts optimiser steps, whether the schedule is in iterations or in epochs."""

import time
from bisect import bisect
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any

import torch
from mmengine.dist import barrier
from mmengine.hooks import EarlyStoppingHook, ParamSchedulerHook
from mmengine.runner import BaseLoop, Runner
from mmengine.runner.utils import calc_dynamic_intervals

from densevit.console import say
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.batches.workers import Batch, LoadingError
from densevit.engine.step import TrainStep
from densevit.engine.training.best_report import BestReport
from densevit.engine.training.history import headline, scalars, with_portable_names
from densevit.engine.training.monitor import Monitor
from densevit.engine.training.saving import Saver
from densevit.engine.training.state import TrainState
from densevit.engine.training.stopping import StopRequest
from densevit.errors import UserError, require_count


class TrainLoop(BaseLoop):
    """Calls mmengine's hooks as its two loops do, and can begin at any step."""

    # mmengine's hooks read these.
    iter = property(lambda self: self.state.iter)
    epoch = property(lambda self: self.state.epoch)
    max_iters = property(lambda self: self.state.max_iters)
    max_epochs = property(lambda self: self.state.max_epochs)

    def __init__(
        self, runner: Runner, state: TrainState, loader: StepLoader, step: TrainStep, saver: Saver
    ) -> None:
        super().__init__(runner, loader)
        self.state, self.step, self.saver = state, step, saver
        options = runner.cfg.train_cfg
        self.val_begin = options.get("val_begin", 1)
        interval = options.get("val_interval", 1 if state.by_epoch else 1000)
        self.val_interval = require_count("train_cfg.val_interval", interval)
        self.stop_training = False  # for hooks that stop early
        self.report: BestReport | None = None
        self.stop = StopRequest()
        logger = (runner.cfg.get("default_hooks") or {}).get("logger") or {}
        self.monitor = Monitor(state, step, self.stop, runner.visualizer, logger.get("interval", 50))

    def replay(self) -> None:
        """Brings schedulers and early stopping to where the run is. A saved state would undo new settings."""
        scores = {row["step"]: row for row in self.state.history.val}
        for hook in self.runner.hooks:
            if isinstance(hook, ParamSchedulerHook):
                for step in range(1, self.iter + 1):
                    for _ in range(self.state.stride):
                        hook.after_train_iter(self.runner, step - 1)
                    if step % self.state.epoch_length == 0:
                        hook.after_train_epoch(self.runner)
                    if step in scores:
                        hook.after_val_epoch(self.runner, scores[step])
            elif isinstance(hook, EarlyStoppingHook):
                for row in scores.values():
                    hook.after_val_epoch(self.runner, row)
        self.stop_training = self.state.history.stopped == self.iter

    def run(self) -> torch.nn.Module:
        runner = self.runner
        runner.call_hook("before_train")
        self.monitor.restart_clock(self.iter)  # a head start is no part of the first step
        try:
            with self.stop.listening(), closing(self._batches()) as batches:
                self._finish(batches)
        except SystemExit:
            if self.saver.last:
                say(f"Stopped. --resume continues from {self.saver.last}")
            raise
        except LoadingError as error:
            if not self.iter:
                raise
            raise UserError(
                f"{error} The run is saved after step {self.iter}: --resume continues from {self.saver.last}"
            ) from error
        if self.stop_training and self.iter < self.max_iters:
            say(
                f"A hook ended the run after step {self.iter} of {self.max_iters}. To train on, change or "
                "remove it in custom_hooks, and use --resume."
            )
        runner.call_hook("after_train")
        self._record()
        return runner.model

    def _finish(self, batches: Iterator[list[Batch]]) -> None:
        state = self.state
        if self._validates_now() and not any(row["step"] == state.iter for row in state.history.val):
            self._validate()  # the run was stopped in the middle of this one
        first = state.iter
        while state.iter < state.max_iters and not self.stop_training:
            if state.iter == first or state.iter % state.epoch_length == 0:
                self.runner.model.train()
                self.runner.call_hook("before_train_epoch")
            asked = time.monotonic()
            try:
                passes = next(batches)
            except LoadingError:
                self.saver.rescue()
                raise
            self.monitor.add(data_time=time.monotonic() - asked)
            self._train(passes)

    def _batches(self) -> Generator[list[Batch], None, None]:
        # A custom hook may change the pipeline between epochs, which only new workers would see.
        span = self.state.epoch_length if self.runner.cfg.get("custom_hooks") else self.max_iters
        while True:
            yield from self.dataloader.take(span - self.iter % span)

    def _train(self, batches: list[Batch]) -> None:
        runner, state = self.runner, self.state
        where: dict[str, Any] = dict(batch_idx=state.iter % state.epoch_length, data_batch=batches[0].data)
        for hook in runner.hooks:  # in mmengine, a step has the rate of its last iteration
            for _ in range(state.stride - 1 if isinstance(hook, ParamSchedulerHook) else 0):
                hook.after_train_iter(runner, **where)
        runner.call_hook("before_train_iter", **where)
        outputs = self.step(batches)
        self.monitor.watch(outputs)
        runner.call_hook("after_train_iter", **where, outputs=outputs)
        state.iter += 1
        if state.iter % state.epoch_length == 0:
            runner.call_hook("after_train_epoch")
            state.epoch += state.by_epoch
        signal = self.monitor.stop_signal
        self.saver.after_step(needed=bool(signal) or self._validates_now() or self.stop_training)
        if signal:
            self._record()
            barrier()  # launchers kill the rest once one process has ended
            raise SystemExit(128 + signal)
        if self._validates_now():
            self._validate()

    def _validates_now(self) -> bool:
        state = self.state
        count, inside = (
            divmod(state.iter, state.epoch_length) if state.by_epoch else (state.iter * state.stride, 0)
        )
        if self.runner.val_loop is None or inside or count < max(self.val_begin, 1):
            return False
        starts, intervals = calc_dynamic_intervals(
            self.val_interval, self.runner.cfg.train_cfg.get("dynamic_intervals")
        )
        interval = intervals[bisect(starts, count + 1) - 1]
        is_due = count % interval == 0 if state.by_epoch else state.has_reached(interval)
        return is_due or state.iter == state.max_iters

    def _validate(self) -> None:
        runner = self.runner
        if self.step.ddp:
            self.step.statistics.share()
            barrier()  # from here a signal ends a process at once, so rank 0 must have saved
        if self.report:
            self.report.begin()
        with self.stop.immediate():
            scores = scalars(runner.val_loop.run())
        runner.model.train()
        say(f"Validation after step {self.iter}: {headline(scores)}")
        runner.visualizer.add_scalars(with_portable_names(scores), step=self.iter)
        is_best = self.saver.keep_best(scores)
        if self.report:
            self.report.end(scores, is_best)
        self.state.history.val.append(dict(scores, step=self.iter))
        if self.iter < self.max_iters:
            self._record()

    def _record(self) -> None:
        self.state.history.stopped = self.iter if self.stop_training else None
        if self.runner.rank == 0:
            self.state.history.write(self.saver.folder.path)
            self.state.history.draw(self.saver.folder.path)
