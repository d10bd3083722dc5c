"""Where a training run is. The loop advances it, and its helpers read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil
from typing import Any, Self

from densevit.engine.training.history import History
from densevit.errors import UserError, require_count


@dataclass
class TrainState:
    """`iter` counts optimiser steps. A schedule in iterations is one long epoch, as in mmengine.

    `stride` is the number of the config's iterations in a step.
    """

    by_epoch: bool
    epoch_length: int
    max_epochs: int
    iter: int = 0
    epoch: int = 0
    stride: int = 1
    history: History = field(default_factory=History)

    @classmethod
    def at(cls, step: int, train_cfg: Mapping[str, Any], steps_per_epoch: int, stride: int = 1) -> Self:
        implied = "EpochBasedTrainLoop" if train_cfg.get("by_epoch") else "IterBasedTrainLoop"
        kind = train_cfg.get("type") or implied
        if kind not in ("EpochBasedTrainLoop", "IterBasedTrainLoop"):
            raise UserError(
                f"train_cfg has the custom loop {kind}. Run this config with mmengine's own Runner."
            )
        by_epoch = kind == "EpochBasedTrainLoop"
        key, other = ("max_epochs", "max_iters") if by_epoch else ("max_iters", "max_epochs")
        if other in train_cfg:
            raise UserError(f"This schedule's length is train_cfg.{key}. Set that in place of {other}.")
        length = require_count(f"train_cfg.{key}", train_cfg.get(key))
        if by_epoch:
            return cls(True, steps_per_epoch, length, step, step // steps_per_epoch, stride)
        return cls(False, ceil(length / stride), 1, step, 0, stride)

    def has_reached(self, interval: int) -> bool:
        """Whether the last step completed a multiple of so many iterations."""
        return self.iter * self.stride % interval < self.stride

    @property
    def max_iters(self) -> int:
        return self.max_epochs * self.epoch_length
