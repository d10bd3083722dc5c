"""mmdet's second stage, sampling and scoring the whole batch at once."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models import roi_heads
from mmdet.models.losses import CrossEntropyLoss, accuracy
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from densevit.models.detection.box_coding import encode, is_usual_coder
from densevit.models.detection.box_head import Shared2FCBBoxHead, detect
from densevit.models.detection.mask_head import FCNMaskHead, mask_targets
from densevit.models.detection.sampling import (
    BACKGROUND,
    IGNORED,
    Padded,
    is_usual_sampling,
    match,
    padded,
    pick,
    sample,
)
from densevit.models.detection.suppression import is_usual_nms
from densevit.ops.upload import upload
from densevit.registry import MODELS


@MODELS.register_module()
class StandardRoIHead(roi_heads.StandardRoIHead):
    """Gives mmdet's losses and detections. Unusual settings take mmdet's own path."""

    compiled_methods = ("box_losses",)

    def loss(
        self, x: Sequence[Tensor], rpn_results_list: list[InstanceData], batch_data_samples: list
    ) -> dict[str, Tensor]:
        if not self.has_usual_loss():
            return super().loss(x, rpn_results_list, batch_data_samples)
        truths = [image.gt_instances for image in batch_data_samples]
        objects = padded([truth.bboxes for truth in truths])
        rois, matched, counts = self._sample(padded([found.bboxes for found in rpn_results_list]), objects)
        positives, images = rois[: len(matched)], rois[: len(matched), 0].long()
        labels = pad_sequence([truth.labels for truth in truths], batch_first=True)[images, matched]
        targets = encode(self.bbox_head.bbox_coder, positives[:, 1:], objects.boxes[images, matched])
        losses = self.box_losses(_pool(self.bbox_roi_extractor, x, rois), labels, targets)
        if self.with_mask:
            logits = self.mask_head.logits_for(_pool(self.mask_roi_extractor, x, positives), labels)
            parts = zip(positives[:, 1:].split(counts), matched.split(counts), truths, strict=True)
            masks = torch.cat(
                [mask_targets(boxes, own, truth.masks, self.train_cfg) for boxes, own, truth in parts]
            )
            criterion = self.mask_head.loss_mask
            losses["loss_mask"] = (
                criterion(logits, masks, torch.zeros_like(labels)) if len(masks) else logits.sum()
            )
        return losses

    def _sample(self, proposals: Padded, objects: Padded) -> tuple[Tensor, Tensor, list[int]]:
        """The sampled RoIs with all positives first, the positives' objects, and their count by image."""
        boxes, matches = proposals.boxes, match(self.bbox_assigner, proposals, objects)
        if self.bbox_sampler.add_gt_as_proposals:
            themselves = torch.arange(objects.boxes.shape[1], device=boxes.device)
            themselves = themselves.where(objects.present, IGNORED)
            boxes, matches = torch.cat([objects.boxes, boxes], 1), torch.cat([themselves, matches], 1)
        chosen, matched = sample(self.bbox_sampler, matches)
        # The heads' work grows with the number of positives, which is worth one wait to learn.
        kinds = matched.flatten().cpu()
        (positives,), (negatives,) = (kinds >= 0).nonzero().T, (kinds == BACKGROUND).nonzero().T
        counts = (kinds >= 0).view(matched.shape).sum(1).tolist()
        order = upload(torch.cat([positives, negatives]), boxes.device)
        rois = torch.cat([order[:, None] // chosen.shape[1], pick(boxes, chosen).flatten(0, 1)[order]], dim=1)
        return rois, matched.flatten()[order[: len(positives)]], counts

    def box_losses(self, features: Tensor, labels: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`labels` and `targets` are those of the first RoIs. The rest are background."""
        head, count, positives = self.bbox_head, features.shape[0], labels.shape[0]
        logits, deltas = head(features)
        deltas = deltas[:positives]
        if not head.reg_class_agnostic:
            deltas = deltas.unflatten(1, (-1, 4))[torch.arange(positives, device=labels.device), labels]
        labels = F.pad(labels, (0, count - positives), value=head.num_classes)
        return dict(
            loss_cls=head.loss_cls(logits, labels, avg_factor=max(count, 1)),
            acc=accuracy(logits, labels),
            loss_bbox=head.loss_bbox(deltas, targets, avg_factor=count) if positives else deltas.sum(),
        )

    def predict_bbox(
        self,
        x: Sequence[Tensor],
        batch_img_metas: list[dict],
        rpn_results_list: list[InstanceData],
        rcnn_test_cfg: Any,
        rescale: bool = False,
    ) -> list[InstanceData]:
        proposals, head = [found.bboxes for found in rpn_results_list], self.bbox_head
        counts = [len(boxes) for boxes in proposals]
        if not (self._has_usual_box_head() and rcnn_test_cfg and is_usual_nms(rcnn_test_cfg) and any(counts)):
            return super().predict_bbox(x, batch_img_metas, rpn_results_list, rcnn_test_cfg, rescale)
        rois = bbox2roi(proposals)
        outputs = [part.detach().split(counts) for part in head(_pool(self.bbox_roi_extractor, x, rois))]
        logits, deltas = (pad_sequence(part, batch_first=True) for part in outputs)
        candidates = Padded(*(part[:, : max(counts)] for part in padded(proposals)))
        detections = detect(head.bbox_coder, candidates, logits, deltas, batch_img_metas, rcnn_test_cfg)
        if detections is None:
            return head.predict_by_feat(rois.split(counts), *outputs, batch_img_metas, rcnn_test_cfg, rescale)
        if rescale:
            for found, meta in zip(detections, batch_img_metas, strict=True):
                found.bboxes /= upload([*meta["scale_factor"]] * 2, rois.device, rois.dtype)
        return detections

    def predict_mask(
        self,
        x: Sequence[Tensor],
        batch_img_metas: list[dict],
        results_list: list[InstanceData],
        rescale: bool = False,
    ) -> list[InstanceData]:
        counts = [len(found) for found in results_list]
        if not isinstance(self.mask_head, FCNMaskHead) or self.with_shared_head or not any(counts):
            return super().predict_mask(x, batch_img_metas, results_list, rescale)
        features = _pool(self.mask_roi_extractor, x, bbox2roi([found.bboxes for found in results_list]))
        logits = self.mask_head.logits_for(features, torch.cat([found.labels for found in results_list]))
        return self.mask_head.predict_by_feat(
            logits.split(counts), results_list, batch_img_metas, self.test_cfg, rescale
        )

    def has_usual_loss(self) -> bool:
        usual_masks = not self.with_mask or (
            isinstance(self.mask_head, FCNMaskHead) and type(self.mask_head.loss_mask) is CrossEntropyLoss
        )
        usual_sampling = is_usual_sampling(self.bbox_assigner, self.bbox_sampler, self.train_cfg)
        return (
            usual_masks
            and usual_sampling
            and self._has_usual_box_head()
            and not self.bbox_head.reg_decoded_bbox
        )

    def _has_usual_box_head(self) -> bool:
        head = self.bbox_head
        return (
            type(head) is Shared2FCBBoxHead
            and is_usual_coder(head.bbox_coder)
            and type(head.loss_cls) is CrossEntropyLoss
            and head.with_cls
            and head.with_reg
            and not self.with_shared_head
        )


def _pool(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    return extractor(maps[: extractor.num_inputs], rois)
