"""Starts a backbone from a teacher in place of pretrained weights, and keeps the record of that."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from mmengine import Config
from mmengine.hooks import Hook

from densevit.adapt.probing import build_on_meta, output_levels
from densevit.console import say
from densevit.errors import UserError, unknown_name
from densevit.models.backbones import create_backbone
from densevit.models.backbones.base import Backbone
from densevit.models.feature_distillation import FeatureDistillation
from densevit.tasks import task_of
from densevit.transfer import DownloadError

TEACHER, TEACHER_STAGES = "dinov2_small", (2, 3)
RECORD = "facebook/dinov2-small, in place of ImageNet weights. This is not the paper's start."
WHEN = ("gone", "always", "never")


@dataclass(frozen=True)
class Settings:
    """The config's `distil`.

    Args:
        when: If the published weights are "gone", "always" or "never".
        weight: That of the teacher's loss at the first step. It falls linearly to 0.
        min_lr: The least peak rate of the backbone under Adam. Recipes' rates are for pretrained weights.
    """

    when: str = "gone"
    weight: float = 20.0
    min_lr: float = 5e-4

    def __post_init__(self) -> None:
        if self.when not in WHEN:
            raise unknown_name("distil.when", self.when, WHEN)
        if not (self.weight > 0 and self.min_lr >= 0):
            raise UserError("distil.weight must be above 0, and distil.min_lr at least 0.")


class Origin(Hook):
    """Notes in every checkpoint whether this run, or one that it started from, learnt from the teacher."""

    thawed = False  # the run trains what its config freezes, and so must one that resumes it

    def __init__(self, distilled_from: str | None) -> None:
        self.distilled_from = distilled_from

    def adjust_rates(self, optimizer: torch.optim.Optimizer) -> None:
        """Comes before the schedulers are built."""

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if self.distilled_from:
            checkpoint["meta"]["distilled_from"] = self.distilled_from
        if self.thawed:
            checkpoint["meta"]["thawed"] = True

    def after_run(self, runner: Any) -> None:
        if self.distilled_from:
            say(f"These weights were distilled from {self.distilled_from}")


class Teaching(Origin):
    """Gives a model its `FeatureDistillation`, schedules the loss, and saves the projectors for resuming."""

    def __init__(self, model: Any, config: Config, settings: Settings) -> None:
        super().__init__(RECORD)
        self.settings = settings
        channels = _channels(model, config)
        teacher = _teacher().to(next(model.parameters()).device)
        self.distillation = FeatureDistillation(model, teacher, channels)
        self.pupils = model.backbone, self.distillation
        say(f"The backbone learns from the teacher {RECORD}")

    def adjust_rates(self, optimizer: torch.optim.Optimizer) -> None:
        least = self.settings.min_lr
        if not isinstance(optimizer, torch.optim.Adam):
            return
        pupils = {parameter for part in self.pupils for parameter in part.parameters()}
        slow = [g for g in optimizer.param_groups if 0 < g["lr"] < least and pupils & set(g["params"])]
        for group in slow:
            optimizer.param_groups.append(
                dict(group, lr=least, params=[p for p in group["params"] if p in pupils])
            )
            group["params"] = [p for p in group["params"] if p not in pupils]
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        if slow:
            say(
                f"The backbone starts from random values, so its rate is raised to {least:g} (distil.min_lr)."
            )

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any = None) -> None:
        self.distillation.weight.fill_(self.settings.weight * (1 - runner.iter / runner.max_iters))

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        super().before_save_checkpoint(runner, checkpoint)
        if "optimizer" in checkpoint:
            checkpoint["projectors"] = self.distillation.projectors.state_dict()

    def after_load_checkpoint(self, runner: Any, checkpoint: Mapping[str, Any]) -> None:
        self.distillation.projectors.load_state_dict(checkpoint["projectors"])


def _channels(model: Any, config: Config) -> list[int]:
    """Those of the backbone's outputs, if it can be taught."""
    backbone = getattr(model, "backbone", None)
    if backbone is None or not any(parameter.requires_grad for parameter in backbone.parameters()):
        raise UserError("A teacher needs a model.backbone that is not wholly frozen. Use --pretrained PATH.")
    if isinstance(backbone, Backbone):
        return list(backbone.out_channels)
    try:
        copy = build_on_meta(config.model.backbone, config.get("default_scope"))
        return [level.channels for level in output_levels(copy, side=task_of(config).usual_size(config)[0])]
    except (AttributeError, TypeError, RuntimeError, IndexError) as error:
        raise UserError(
            f"{type(backbone).__name__} cannot learn from a teacher, which needs a backbone that turns "
            "colour images into feature maps. Use --pretrained PATH or --pretrained none."
        ) from error


def _teacher() -> Backbone:
    try:
        return create_backbone(TEACHER, pretrained=True, out_indices=TEACHER_STAGES)
    except DownloadError as error:
        raise UserError(
            f"The teacher is not available. {error.cause} "
            "Copy it into this machine's Hugging Face cache, or use --pretrained PATH or --pretrained none."
        ) from error
