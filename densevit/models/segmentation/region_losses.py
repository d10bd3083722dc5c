"""mmseg's overlap, distance and focal losses, which here learn nothing from the head's ignored pixels.

With one output channel, it stands for class 1. Without ignored pixels, more channels give mmseg's values.
"""

from typing import Any

import torch
from mmseg.models import losses
from mmseg.models.losses.dice_loss import dice_loss
from mmseg.models.losses.focal_loss import py_sigmoid_focal_loss
from mmseg.registry import MODELS as STOCK
from torch import Tensor
from torch.nn import functional as F

from densevit.registry import MODELS

_CERTAIN = 1e4  # a logit that leaves the other classes nothing


@MODELS.register_module()
class DiceLoss(losses.DiceLoss):
    """mmseg counts ignored pixels as belonging to no class, and trains a single channel on class 0."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: int | None = None,
        reduction_override: str | None = None,
        ignore_index: int = 255,
        **unused: Any,
    ) -> Tensor:
        if pred.shape == target.shape:  # masks, not labels
            return super().forward(pred, target, weight, avg_factor, reduction_override)
        count, labelled = pred.shape[1], (target != ignore_index)[:, None]
        if self.activate:
            pred = pred.sigmoid() if self.use_sigmoid or count == 1 else pred.softmax(1)
        classes = torch.arange(count, device=pred.device).view(-1, 1, 1) + (count == 1)
        return self.loss_weight * dice_loss(
            pred * labelled,
            (target[:, None] == classes) & labelled,
            weight,
            eps=self.eps,
            reduction=reduction_override or self.reduction,
            naive_dice=self.naive_dice,
            avg_factor=avg_factor,
            ignore_index=self.ignore_index,
        )


@MODELS.register_module()
class TverskyLoss(losses.TverskyLoss):
    """mmseg's does not hear the head's `ignore_index`, and gives a single channel no gradient."""

    def forward(self, pred: Tensor, target: Tensor, ignore_index: int = 255, **options: Any) -> Tensor:
        target = target.masked_fill(target == ignore_index, self.ignore_index)
        return super().forward(_two_or_more(pred), target, **options)


@MODELS.register_module()
class HuasdorffDisstanceLoss(losses.HuasdorffDisstanceLoss):
    """mmseg trains ignored pixels as background. Here they count as predicted so, which costs nothing."""

    def forward(self, pred: Tensor, target: Tensor, ignore_index: int = 255, **options: Any) -> Tensor:
        pred, ignored = _two_or_more(pred), (target == ignore_index) | (target == self.ignore_index)
        background = F.pad(pred.new_full((1, 1, 1), _CERTAIN), (0, 0, 0, 0, 0, pred.shape[1] - 1))
        return super().forward(background.where(ignored[:, None], pred), target * ~ignored, **options)


@MODELS.register_module()
class LovaszLoss(losses.LovaszLoss):
    """For a batch without labelled pixels mmseg gives an empty tensor, whose mean is NaN."""

    def forward(self, *args: Any, **options: Any) -> Tensor:
        loss = super().forward(*args, **options)
        return loss if loss.numel() else loss.sum()


@MODELS.register_module()
class FocalLoss(losses.FocalLoss):
    """mmseg turns labels into a mask for each class wrongly on a CPU, and for a single channel anywhere."""

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: int | None = None,
        reduction_override: str | None = None,
        ignore_index: int = 255,
        **unused: Any,
    ) -> Tensor:
        if pred.shape == target.shape:  # masks, not labels
            return super().forward(pred, target, weight, avg_factor, reduction_override, ignore_index)
        count, labels = pred.shape[1], target.reshape(-1, 1)
        loss = self.loss_weight * py_sigmoid_focal_loss(
            pred.movedim(1, -1).reshape(-1, count),
            labels == torch.arange(count, device=pred.device) + (count == 1),
            weight=None if weight is None else weight.reshape(-1, 1),
            gamma=self.gamma,
            alpha=self.alpha,
            class_weight=self.class_weight,
            valid_mask=labels != ignore_index,
            reduction=reduction_override or self.reduction,
            avg_factor=avg_factor,
        )
        return loss.view(*target.shape, count).movedim(-1, 1) if loss.ndim else loss


def mended_losses(options: Any) -> Any:
    """A head's `loss_decode`, one loss or several, with ours in place of mmseg's."""
    if isinstance(options, list | tuple):
        return [mended_losses(each) for each in options]
    for ours in (DiceLoss, TverskyLoss, HuasdorffDisstanceLoss, LovaszLoss, FocalLoss):
        if isinstance(options, dict) and _names_stock(options, ours):
            return dict(options, type=f"densevit.{ours.__name__}")
    return options


def _names_stock(options: dict[str, Any], ours: type) -> bool:
    """Whether a config's part is the class of mmseg that ours extends, and not a user's of the same name."""
    name = ours.__name__
    return options.get("type") in (name, f"mmseg.{name}") and STOCK.get(name) is ours.__base__


def _two_or_more(logits: Tensor) -> Tensor:
    """A softmax of 0 and one logit is that logit's sigmoid."""
    return F.pad(logits, (0, 0, 0, 0, 1, 0)) if logits.shape[1] == 1 else logits
