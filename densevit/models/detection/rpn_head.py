"""mmdet's region proposal network, with a backward pass over the sampled anchors only."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import CrossEntropyLoss, dense_heads
from mmdet.models.task_modules import AnchorGenerator
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from densevit.models.detection.anchors import Anchors
from densevit.models.detection.box_coding import decode, encode, is_delta_coder
from densevit.models.detection.sampling import (
    BACKGROUND,
    IGNORED,
    PaddedBoxes,
    gather_boxes,
    is_max_iou_sampling,
    match,
    pad_boxes,
    sample,
)
from densevit.models.detection.suppression import MAX_CANDIDATES, image_limits, is_greedy_nms, top_kept
from densevit.ops.overlaps import nms_mask
from densevit.ops.roi_align import flatten_levels
from densevit.registry import MODELS


@MODELS.register_module()
class RPNHead(dense_heads.RPNHead):
    """Gives mmdet's losses and proposals for the whole batch at once.

    Only a few hundred anchors of an image carry a loss, so the head is run again on just their 3x3 patches,
    and the pass over the whole maps keeps no gradient. Unusual settings take mmdet's own path.

    Each loss is one number, where mmdet lists one for each level. Proposals are ranked by logit, so those
    whose scores tie may come in another order.
    """

    compiled_methods = ("forward_single", "sampled_losses")

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.rpn_conv(x.contiguous(memory_format=torch.channels_last))
        hidden = F.relu(hidden, inplace=self.num_convs == 1)
        # mmdet builds anchors in the type of the scores, and half precision cannot hold pixel positions.
        return self.rpn_cls(hidden).float(), self.rpn_reg(hidden).float()

    def loss_and_predict(
        self, x: Sequence[Tensor], batch_data_samples: list, proposal_cfg: Any = None
    ) -> tuple[dict[str, Tensor], list[InstanceData]]:
        if not self.supports_batched_loss():
            return super().loss_and_predict(
                x, [_class_agnostic(image) for image in batch_data_samples], proposal_cfg
            )
        anchors = Anchors(self.prior_generator, x)
        objects = pad_boxes([image.gt_instances.bboxes for image in batch_data_samples])
        flags = anchors.valid_flags([image.pad_shape for image in batch_data_samples])
        matches = []
        for index, image in enumerate(batch_data_samples):  # padding would multiply a quarter million anchors
            own = PaddedBoxes(*(part[index, None, : max(len(image.gt_instances), 1)] for part in objects))
            matches.append(match(self.assigner, PaddedBoxes(anchors.boxes[None], flags[index, None]), own))
        chosen, matched = sample(self.sampler, torch.cat(matches))

        rows, inside = anchors.neighbours(chosen // anchors.per_pixel)
        table = flatten_levels(x)
        patches = table.gather(1, rows.flatten(1)[..., None].expand(-1, -1, table.shape[2]))
        patches = (patches.unflatten(1, (-1, 9)) * inside[..., None]).flatten(2)
        targets = encode(self.bbox_coder, anchors.boxes[chosen], gather_boxes(objects.boxes, matched.relu()))
        losses = self.sampled_losses(patches, chosen % anchors.per_pixel, matched, targets)
        with torch.no_grad():
            metas = [image.metainfo for image in batch_data_samples]
            return losses, self.predict_by_feat(
                *self(x), batch_img_metas=metas, cfg=proposal_cfg, anchors=anchors
            )

    def sampled_losses(
        self, patches: Tensor, kinds: Tensor, matched: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        """Inputs are [batch, samples, ...]. `kinds` says which of a pixel's anchors each sample is."""
        hidden = _as_linear(self.rpn_conv, patches).relu()
        logits = _as_linear(self.rpn_cls, hidden).float().gather(2, kinds[..., None])[..., 0]
        deltas = _as_linear(self.rpn_reg, hidden).float().unflatten(2, (-1, 4))
        deltas = deltas.gather(2, kinds[..., None, None].expand(-1, -1, 1, 4))[:, :, 0]
        positive = matched >= 0
        # mmdet counts at least one positive and one negative in every image.
        count = (positive.sum(1).clamp(min=1) + (matched == BACKGROUND).sum(1).clamp(min=1)).sum()
        # Zeros in place of weights, which mmdet's L1 loss would read on the host.
        deltas, targets = deltas.where(positive[..., None], 0), targets.where(positive[..., None], 0)
        return dict(
            loss_rpn_cls=self.loss_cls(logits, positive.long(), matched != IGNORED, avg_factor=count),
            loss_rpn_bbox=self.loss_bbox(deltas, targets, avg_factor=count),
        )

    def predict_by_feat(
        self,
        cls_scores: list[Tensor],
        bbox_preds: list[Tensor],
        *,
        batch_img_metas: list[dict],
        cfg: Any = None,
        rescale: bool = False,
        anchors: Anchors | None = None,
    ) -> list[InstanceData]:
        cfg = self.test_cfg if cfg is None else cfg
        if rescale or not self.supports_batched_proposals(cfg):
            return super().predict_by_feat(cls_scores, bbox_preds, None, batch_img_metas, cfg, rescale)
        anchors = anchors or Anchors(self.prior_generator, cls_scores)
        logits, chosen = _topk_per_level(cls_scores, anchors.starts, cfg["nms_pre"])
        deltas = gather_boxes(flatten_levels(bbox_preds).detach().view(len(chosen), -1, 4), chosen)
        limits = image_limits(batch_img_metas, chosen.device)
        boxes = decode(self.bbox_coder, anchors.boxes[chosen], deltas, limits)
        sizes = boxes[..., 2:] - boxes[..., :2]
        valid = (logits > -torch.inf) & (sizes > cfg.get("min_bbox_size", -1)).all(2)

        sets = (len(chosen) * len(cls_scores), -1)  # each level of each image is suppressed by itself
        classes = valid.view(sets).int() - 1
        kept = nms_mask(boxes.view(*sets, 4), classes, cfg["nms"]["iou_threshold"]).view_as(valid)
        return top_kept(boxes, logits.sigmoid(), torch.zeros_like(chosen), kept, cfg["max_per_img"])

    def supports_batched_loss(self) -> bool:
        return (
            self._has_standard_anchors()
            and is_max_iou_sampling(self.assigner, self.sampler, self.train_cfg)
            and not self.sampler.add_gt_as_proposals
            and self.train_cfg["allowed_border"] < 0
            and self.num_convs == 1
            and type(self.loss_cls) is CrossEntropyLoss
            and self.loss_cls.class_weight is None
            and not self.reg_decoded_bbox
        )

    def supports_batched_proposals(self, cfg: Any) -> bool:
        return (
            self._has_standard_anchors()
            and is_greedy_nms(cfg)
            and 0 < cfg.get("nms_pre", -1) <= MAX_CANDIDATES
        )

    def _has_standard_anchors(self) -> bool:
        generator = self.prior_generator
        standard = type(generator) is AnchorGenerator and not generator.use_box_type
        return standard and self.use_sigmoid_cls and is_delta_coder(self.bbox_coder)


def _as_linear(conv: nn.Conv2d, patches: Tensor) -> Tensor:
    return F.linear(patches, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias)


def _topk_per_level(maps: Sequence[Tensor], starts: Sequence[int], count: int) -> tuple[Tensor, Tensor]:
    """Sorted logits and their anchors, [batch, levels * count]. Small levels are padded with -inf."""
    logits, indices = [], []
    for level, start in zip(maps, starts, strict=True):
        flat = level.detach().permute(0, 2, 3, 1).flatten(1)
        values, places = flat.topk(min(count, flat.shape[1]))
        logits.append(values.T)
        indices.append(places.T + start)
    columns = pad_sequence(logits, padding_value=-torch.inf), pad_sequence(indices)  # [count, levels, batch]
    return columns[0].permute(2, 1, 0).flatten(1), columns[1].permute(2, 1, 0).flatten(1)


def _class_agnostic(image: Any) -> Any:
    """A copy of a data sample whose objects all have the label 0."""
    image, objects = image.clone(), image.gt_instances.clone()
    objects.labels = torch.zeros_like(objects.labels)
    image.gt_instances = objects
    return image
