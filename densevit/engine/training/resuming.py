"""Continues a run from its checkpoint."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mmengine import Config
from mmengine.hooks import ParamSchedulerHook

from densevit.checkpoints.filling import fit
from densevit.checkpoints.format import check_classes, check_resumable
from densevit.checkpoints.reading import locate, read_checkpoint
from densevit.console import say, warn
from densevit.engine.batches.batch_plan import BatchPlan
from densevit.engine.training.loop import TrainLoop
from densevit.engine.training.optimizer import load_optimizer_state
from densevit.engine.training.work_folder import WorkFolder
from densevit.errors import UserError


@dataclass
class Resumption:
    """`in_place`: the checkpoint is the work folder's newest, so the run there goes on."""

    path: Path
    checkpoint: dict[str, Any]
    in_place: bool

    @classmethod
    def find(cls, config: Config) -> Self | None:
        """`config.resume` is "auto" or a checkpoint. True means `load_from` if set, as in mmengine."""
        source = config.get("resume")
        if source is True:
            source = config.get("load_from") or "auto"
        if not source:
            return None
        folder = WorkFolder(config.work_dir)
        if source != "auto":
            path = locate(source)
            found = cls(path, read_checkpoint(path), any(map(path.samefile, folder.checkpoints()[:1])))
        elif newest := folder.read_newest():
            found = cls(*newest, in_place=True)
        else:
            say(f"{folder.path} holds no checkpoint yet, so this is a new run.")
            return None
        check_resumable(found.checkpoint, found.path)
        return found

    @property
    def meta(self) -> dict[str, Any]:
        return self.checkpoint["meta"]

    @property
    def step(self) -> int:
        return self.meta["iter"]

    @property
    def plan(self) -> BatchPlan:
        return BatchPlan(**self.meta["batch"])

    def restore(self, loop: TrainLoop) -> None:
        checkpoint, step = self.checkpoint, loop.step
        self._check_data(loop)
        if fault := fit(step.model, checkpoint["state_dict"]).fault():
            raise UserError(f"Cannot resume from {self.path} with this config: {fault}.")
        loop.runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
        step.model.load_state_dict(checkpoint["state_dict"])
        load_optimizer_state(step.optimizer, step.model, checkpoint["optimizer"])
        if checkpoint["loss_scaler"]:
            step.scaler.load_state_dict(checkpoint["loss_scaler"])
        loop.history.read(self.path.parent, self.step)
        _replay_schedule(loop)
        self.checkpoint = {"meta": self.meta}  # the run holds this object, and need not hold the tensors
        say(f"Resumed from {self.path} after step {self.step} of {loop.max_iters}.")

    def _check_data(self, loop: TrainLoop) -> None:
        loader = loop.dataloader
        check_classes(self.checkpoint, self.path, getattr(loader.dataset, "metainfo", {}).get("classes"))
        if loop.by_epoch and len(loader) != self.meta["steps_per_epoch"]:
            raise UserError(
                f"An epoch had {self.meta['steps_per_epoch']} steps of {self.plan.total} images and now has "
                f"{len(loader)} of {loader.plan.total}, which would shift the schedule. Resume with the same "
                "data and total batch, or start a new run from the weights with --pretrained."
            )
        if loader.plan.total != self.plan.total:
            warn(f"The run had {self.plan.total} images a step, and goes on with {loader.plan.total}.")


def _replay_schedule(loop: TrainLoop) -> None:
    """Steps the config's schedulers to where the run is. Their saved state would undo a longer schedule."""
    scores = {row["step"]: row for row in loop.history.val}
    for hook in loop.runner.hooks:
        if isinstance(hook, ParamSchedulerHook):
            for step in range(1, loop.iter + 1):
                hook.after_train_iter(loop.runner, step - 1)
                if step % loop.epoch_length == 0:
                    hook.after_train_epoch(loop.runner)
                if step in scores:
                    hook.after_val_epoch(loop.runner, scores[step])
