"""Continues a run from its checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mmengine import Config
from torch import nn

from densevit.checkpoints.filling import match_state
from densevit.checkpoints.format import check_classes, check_resumable
from densevit.checkpoints.reading import read_located
from densevit.checkpoints.statements import stored_config
from densevit.configure.merging import bare
from densevit.console import say, warn
from densevit.engine.batches.batch_plan import BatchPlan
from densevit.engine.batches.step_loader import StepLoader
from densevit.engine.optimizer import load_optimizer_state
from densevit.engine.step import TrainStep
from densevit.engine.training.state import TrainState
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError
from densevit.trained.reconciling import contradictions


@dataclass
class Resumption:
    """`in_place`: the checkpoint is the work folder's newest, so the run there goes on."""

    path: Path
    checkpoint: dict[str, Any]
    in_place: bool
    has_same_hooks: bool = True
    changed: tuple[str, ...] = ()  # the splits whose data are no longer the run's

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
            path, checkpoint = read_located(source)
            found = cls(path, checkpoint, any(map(path.samefile, folder.checkpoints()[:1])))
        elif newest := folder.read_newest():
            found = cls(*newest, in_place=True)
        else:
            say(f"{folder.path} holds no checkpoint yet, so this is a new run.")
            return None
        check_resumable(found.checkpoint, found.path)
        if differing := contradictions(config, found.checkpoint, found.path):
            raise UserError(
                f"Cannot resume: {differing[0]}. Use the run's own config, or start a new run from its "
                "weights with --pretrained."
            )
        before = stored_config(found.checkpoint) or {}
        found.has_same_hooks = bare(before.get("custom_hooks")) == bare(config.to_dict().get("custom_hooks"))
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

    def plan_for(self, plan: BatchPlan, batch_size: int | None) -> BatchPlan | None:
        """The run's own passes, unless the config now asks for others."""
        loader = (stored_config(self.checkpoint) or {}).get("train_dataloader") or {}
        before = (self.plan.total, self.plan.processes, loader.get("batch_size"))
        return self.plan if before == (plan.total, plan.processes, batch_size) else None

    def check_model(self, model: nn.Module) -> None:
        """Also gives the optimiser's state the names that the model's weights have today."""
        weights, optimizer = self.checkpoint["state_dict"], self.checkpoint["optimizer"]
        match = match_state(model, weights)
        if fault := match.fault():
            raise UserError(f"Cannot resume from {self.path} with this config: {fault}.")
        names = {id(tensor): name for name, tensor in match.given.items()}
        optimizer["state"] = {
            names.get(id(weights.get(old)), old): each for old, each in optimizer["state"].items()
        }

    def restore(self, state: TrainState, step: TrainStep, call_hook: Callable[..., None]) -> None:
        checkpoint = self.checkpoint
        call_hook("after_load_checkpoint", checkpoint=checkpoint)
        step.model.load_state_dict(checkpoint["state_dict"])
        load_optimizer_state(step.optimizer, step.model, checkpoint["optimizer"])
        step.restore_loss_scale(checkpoint["loss_scaler"])
        state.history.read(self.path.parent, self.step)
        if "val" in self.changed:  # the last step is validated again
            state.history.val = [row for row in state.history.val if row["step"] < self.step]
        if self.changed or not self.has_same_hooks:
            state.history.stopped = None
        self.checkpoint = {"meta": self.meta}  # the run holds this object, and need not hold the tensors
        say(f"Resumed from {self.path} after step {self.step} of {state.max_iters}.")

    def check_data(self, loader: StepLoader, by_epoch: bool, fingerprints: dict[str, str]) -> None:
        check_classes(self.meta, self.path, getattr(loader.dataset, "metainfo", {}).get("classes"))
        if by_epoch and len(loader) != self.meta["steps_per_epoch"]:
            raise UserError(
                f"An epoch had {self.meta['steps_per_epoch']} steps of {self.plan.total} images and now has "
                f"{len(loader)} of {loader.plan.total}, which would shift the schedule. Resume with the same "
                "data and total batch, or start a new run from the weights with --pretrained."
            )
        if loader.plan.total != self.plan.total:
            warn(f"The run had {self.plan.total} images a step, and goes on with {loader.plan.total}.")
        resized = loader.plan.total == self.plan.total and len(loader) != self.meta["steps_per_epoch"]
        earlier = self.meta.get("fingerprints", dict(train="other") if resized else {})  # 0.1.0 kept none
        self.changed = tuple(split for split, now in fingerprints.items() if earlier.get(split, now) != now)
        if "train" in self.changed:
            warn(
                f"The training data differ from those that {self.path} was trained on. The run goes on from "
                f"step {self.step} with the new data. For a whole schedule on them, use --pretrained."
            )
        if "val" in self.changed:
            warn("The validation data or settings have changed, so earlier scores do not compare.")
