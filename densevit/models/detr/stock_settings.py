"""Reads the losses and costs of one of mmdet's heads as a `HungarianLoss`. Other formulas are refused."""

from typing import Any

from mmdet.models import losses
from mmdet.models.task_modules.assigners import HungarianAssigner
from mmdet.models.task_modules.assigners import match_cost as costs

from densevit.errors import UserError
from densevit.models.detr.loss import HungarianLoss
from densevit.models.detr.matcher import HungarianMatcher

# For each of mmdet's parts: the argument of ours that its weight becomes, and the settings that we assume.
_COSTS: dict[type, tuple[str, dict[str, Any]]] = {
    costs.ClassificationCost: ("class_weight", {}),
    costs.FocalLossCost: ("class_weight", dict(binary_input=False)),
    costs.BBoxL1Cost: ("bbox_weight", dict(box_format="xywh")),
    costs.IoUCost: ("giou_weight", dict(iou_mode="giou")),
    costs.CrossEntropyLossCost: ("mask_weight", dict(use_sigmoid=True)),
    costs.DiceCost: ("dice_weight", dict(pred_act=True, eps=1.0, naive_dice=True)),
}
_LOSSES: dict[str, tuple[str, type, dict[str, Any]]] = {
    "loss_bbox": ("bbox_weight", losses.L1Loss, {}),
    "loss_iou": ("giou_weight", losses.GIoULoss, {}),
    "loss_mask": ("mask_weight", losses.CrossEntropyLoss, dict(use_sigmoid=True, class_weight=None)),
    "loss_dice": (
        "dice_weight",
        losses.DiceLoss,
        dict(use_sigmoid=True, activate=True, naive_dice=True, eps=1.0),
    ),
}


def criterion_of(head: Any, no_object_weight: float | None = None) -> HungarianLoss:
    """With a `no_object_weight`, classes are to have a softmax. Without, they are to have a focal loss."""
    classes = head.loss_cls
    if no_object_weight is None:
        _check(head, "loss_cls", classes, losses.FocalLoss, dict(activated=False, reduction="mean"))
        options = dict(class_loss="focal", alpha=classes.alpha, gamma=classes.gamma)
    else:
        settings = dict(use_sigmoid=False, use_mask=False, reduction="mean")
        _check(head, "loss_cls", classes, losses.CrossEntropyLoss, settings)
        options = dict(no_object_weight=no_object_weight)
    for key, (argument, kind, settings) in _LOSSES.items():
        if hasattr(head, key):
            _check(head, key, getattr(head, key), kind, settings | dict(reduction="mean"))
            options[argument] = getattr(head, key).loss_weight
    matcher = _matcher_of(head, ["class_weight", *options]) if head.train_cfg else None
    return HungarianLoss(matcher, classes.loss_weight, **options)


def require(head: Any, holds: bool, setting: str) -> None:
    if not holds:
        raise UserError(
            f"densevit.{type(head).__name__} needs {setting}. For another loss, keep mmdet's head."
        )


def _matcher_of(head: Any, arguments: list[str]) -> HungarianMatcher:
    require(head, type(head.assigner) is HungarianAssigner, "the assigner to be HungarianAssigner")
    known = {kind: row for kind, row in _COSTS.items() if row[0] in arguments}
    options: dict[str, Any] = {}
    for cost in head.assigner.match_costs:
        names = ", ".join(kind.__name__ for kind in known)
        require(head, type(cost) in known, f"match_costs from among {names}")
        argument, settings = known[type(cost)]
        require(head, argument not in options, "match_costs to have one cost of each kind")
        _check(head, "a cost in match_costs", cost, type(cost), settings)
        options[argument] = cost.weight
        if type(cost) is costs.FocalLossCost:
            options |= dict(class_cost="focal", alpha=cost.alpha, gamma=cost.gamma)
    absent: dict[str, Any] = {argument: 0.0 for argument, _ in _COSTS.values()}
    return HungarianMatcher(**absent | options)


def _check(head: Any, key: str, part: Any, kind: type, settings: dict[str, Any]) -> None:
    holds = type(part) is kind and all(getattr(part, name) == value for name, value in settings.items())
    shown = ", ".join(f"{name}={value!r}" for name, value in settings.items())
    require(head, holds, f"{key} to be {kind.__name__}({shown})")
