"""Our matching and loss in the heads of mmdet's DETR, Deformable DETR and DINO.

Each has mmdet's arguments, weights and predictions, and reads the weights of losses and costs from them.
Where an image has more objects than queries, mmdet's DETR divides by the matched objects, and we by all.
"""

from collections.abc import Mapping
from typing import Any

import torch
from mmdet.models import dense_heads
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.models.detr.loss import Terms, last_and_earlier, objects_per_rank
from densevit.models.detr.matcher import Matches, Targets, denoising_matches, solve
from densevit.models.detr.samples import targets_of
from densevit.models.detr.stock_layers import ExactLinear
from densevit.models.detr.stock_settings import criterion_of, require
from densevit.registry import MODELS

Metas = list[dict[str, Any]]


@MODELS.register_module()
class DETRHead(dense_heads.DETRHead):
    def __init__(self, num_classes: int, loss_cls: Mapping[str, Any], **options: Any) -> None:
        loss_cls = dict(loss_cls)
        no_object_weight = loss_cls.pop("bg_cls_weight", 1.0)  # mmdet takes it out only for its own class
        super().__init__(num_classes, loss_cls=loss_cls, **options)
        self.criterion = criterion_of(self, no_object_weight)
        require(self, self.loss_cls.class_weight == 1.0, "loss_cls to have class_weight=1.0")
        require(self, not self.sync_cls_avg_factor, "sync_cls_avg_factor=False")

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        # As in PredictionHeads: half precision cannot hold a coordinate to the pixel.
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states.to(self.fc_reg.weight.dtype))

    def loss_by_feat(
        self, logits: Tensor, boxes: Tensor, instances: list[InstanceData], metas: Metas
    ) -> Terms:
        return self.criterion(logits, boxes, _targets(instances, metas))


@MODELS.register_module()
class DeformableDETRHead(dense_heads.DeformableDETRHead):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.criterion = criterion_of(self)
        for layer in (*self.cls_branches, *(branch[-1] for branch in self.reg_branches)):
            layer.__class__ = ExactLinear

    def loss_by_feat(
        self,
        logits: Tensor,
        boxes: Tensor,
        proposal_logits: Tensor | None,
        proposals: Tensor,
        instances: list[InstanceData],
        metas: Metas,
    ) -> Terms:
        targets = _targets(instances, metas)
        stages = {"": (logits, boxes, targets)}
        if proposal_logits is not None:  # which only tell objects from the background
            stages["enc_"] = (
                proposal_logits[None],
                proposals[None],
                targets._replace(labels=targets.labels * 0),
            )
        return self.match_stages(stages)

    def match_stages(self, stages: Mapping[str, tuple[Tensor, Tensor, Targets]]) -> Terms:
        """The losses of the decoder and of the proposals, with one wait for both."""
        costs = [self.criterion.matcher.all_costs(*stage) for stage in stages.values()]
        losses: Terms = {}
        for (prefix, stage), matches in zip(
            stages.items(), solve(costs, stages[""][2].per_image), strict=True
        ):
            losses |= self.stage_losses(prefix, *stage, matches)
        return losses

    def stage_losses(
        self, prefix: str, logits: Tensor, boxes: Tensor, targets: Targets, matches: Matches
    ) -> Terms:
        pairs = matches.objects.shape[1]
        divisor = objects_per_rank(pairs, logits.device)
        terms, errors = self.criterion.terms(logits, boxes, *targets[:3], matches, divisor)
        if not self.sync_cls_avg_factor:
            terms["loss_cls"] = terms["loss_cls"] * (divisor / max(pairs, 1))
        return last_and_earlier(terms, prefix) | ({} if prefix else errors)


@MODELS.register_module()
class DINOHead(DeformableDETRHead, dense_heads.DINOHead):
    def loss_by_feat(  # type: ignore[override]
        self,
        logits: Tensor,
        boxes: Tensor,
        proposal_logits: Tensor,
        proposals: Tensor,
        instances: list[InstanceData],
        metas: Metas,
        dn_meta: Mapping[str, int],
    ) -> Terms:
        targets = _targets(instances, metas)
        noisy, groups = dn_meta["num_denoising_queries"], dn_meta["num_denoising_groups"]
        denoised, found = zip(
            *(x.split([noisy, x.shape[2] - noisy], dim=2) for x in (logits, boxes)), strict=True
        )
        known = denoising_matches(targets, len(logits), groups, noisy // groups)
        losses = self.stage_losses("dn_", denoised[0], denoised[1], targets, known)  # before the host waits
        stages = {
            "": (found[0], found[1], targets),
            "enc_": (proposal_logits[None], proposals[None], targets),
        }
        return self.match_stages(stages) | losses


def _targets(instances: list[InstanceData], metas: Metas) -> Targets:
    return targets_of(instances, [meta["img_shape"] for meta in metas])
