"""Our matching and loss for mmdet's own DETR."""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.models import dense_heads, losses
from mmdet.models.task_modules import BBoxL1Cost, ClassificationCost, HungarianAssigner, IoUCost
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.errors import UserError
from densevit.models.detr.loss import HungarianLoss
from densevit.models.detr.matcher import HungarianMatcher
from densevit.models.detr.samples import targets_of
from densevit.registry import MODELS


@MODELS.register_module()
class DETRHead(dense_heads.DETRHead):
    """mmdet's head, with its arguments, weights and predictions, trained by `HungarianLoss`.

    The weights of losses and costs come from mmdet's settings. Settings for another formula are refused.
    """

    def __init__(self, num_classes: int, loss_cls: Mapping[str, Any], **options: Any) -> None:
        loss_cls = dict(loss_cls)
        no_object_weight = loss_cls.pop("bg_cls_weight", 1.0)  # mmdet takes it out only for its own class
        super().__init__(num_classes, loss_cls=loss_cls, **options)
        _require(
            type(self.loss_cls) is losses.CrossEntropyLoss
            and not self.loss_cls.use_sigmoid
            and self.loss_cls.class_weight == 1.0,
            "loss_cls to be a softmax CrossEntropyLoss with class_weight=1.0",
        )
        _require(type(self.loss_bbox) is losses.L1Loss, "loss_bbox to be L1Loss")
        _require(type(self.loss_iou) is losses.GIoULoss, "loss_iou to be GIoULoss")
        _require(not self.sync_cls_avg_factor, "sync_cls_avg_factor=False")
        self.criterion = HungarianLoss(
            _matcher_for(self.assigner) if self.train_cfg else None,
            class_weight=self.loss_cls.loss_weight,
            bbox_weight=self.loss_bbox.loss_weight,
            giou_weight=self.loss_iou.loss_weight,
            no_object_weight=no_object_weight,
        )

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        # As in PredictionHeads: half precision cannot hold a coordinate to the pixel.
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states.to(self.fc_reg.weight.dtype))

    def loss_by_feat(
        self, logits: Tensor, boxes: Tensor, instances: list[InstanceData], metas: list[dict[str, Any]]
    ) -> dict[str, Tensor]:
        return self.criterion(logits, boxes, targets_of(instances, [meta["img_shape"] for meta in metas]))


def _matcher_for(assigner: Any) -> HungarianMatcher:
    _require(type(assigner) is HungarianAssigner, "the assigner to be HungarianAssigner")
    weights = dict.fromkeys((ClassificationCost, BBoxL1Cost, IoUCost), 0.0)
    for cost in assigner.match_costs:
        _require(
            type(cost) in weights
            and getattr(cost, "box_format", "xywh") == "xywh"
            and getattr(cost, "iou_mode", "giou") == "giou",
            "match_costs of ClassificationCost, BBoxL1Cost(box_format='xywh') and IoUCost(iou_mode='giou')",
        )
        weights[type(cost)] += cost.weight
    return HungarianMatcher(*weights.values())


def _require(holds: bool, setting: str) -> None:
    if not holds:
        raise UserError(
            f"densevit.DETRHead computes DETR's own loss, and needs {setting}. Keep mmdet's head."
        )
