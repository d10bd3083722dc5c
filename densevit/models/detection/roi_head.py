"""mmdet's second stage, sampling and scoring the whole batch at once."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from mmdet.models import roi_heads
from mmdet.models.losses import CrossEntropyLoss, accuracy
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from densevit.models.detection.box_coding import encode, is_delta_coder
from densevit.models.detection.box_head import Shared2FCBBoxHead, detect
from densevit.models.detection.mask_head import FCNMaskHead, mask_targets
from densevit.models.detection.sampling import (
    BACKGROUND,
    IGNORED,
    PaddedBoxes,
    gather_boxes,
    have_masks,
    is_max_iou_sampling,
    match,
    pad_boxes,
    sample,
)
from densevit.models.detection.suppression import is_greedy_nms
from densevit.ops.upload import upload
from densevit.registry import MODELS


@MODELS.register_module()
class StandardRoIHead(roi_heads.StandardRoIHead):
    """Gives mmdet's losses and detections. Unusual settings take mmdet's own path.

    The fast one needs `densevit.Shared2FCBBoxHead`, and for masks `densevit.FCNMaskHead`.
    """

    compiled_methods = ("box_losses",)

    def loss(
        self, x: Sequence[Tensor], rpn_results_list: list[InstanceData], batch_data_samples: list
    ) -> dict[str, Tensor]:
        if not self.supports_batched_loss():
            return super().loss(x, rpn_results_list, batch_data_samples)
        truths = [image.gt_instances for image in batch_data_samples]
        objects = pad_boxes([truth.bboxes for truth in truths])
        proposals = pad_boxes([found.bboxes for found in rpn_results_list])
        host_rois, host_matched = self._sample(proposals, objects)
        rois, matched = upload(host_rois, x[0].device), upload(host_matched, x[0].device)
        positives, images = rois[: len(matched)], rois[: len(matched), 0].long()
        labels = pad_sequence([truth.labels for truth in truths], batch_first=True)[images, matched]
        targets = encode(self.bbox_head.bbox_coder, positives[:, 1:], objects.boxes[images, matched])
        negatives = len(rois) - len(matched)
        losses = self.box_losses(
            _pool(self.bbox_roi_extractor, x, rois),
            F.pad(labels, (0, negatives), value=self.bbox_head.num_classes),
            F.pad(targets, (0, 0, 0, negatives)),
        )
        if self.with_mask:
            host_rois = host_rois[: len(matched)]
            if not (known := torch.from_numpy(have_masks(truths))).all():
                starts = torch.tensor([0, *map(len, truths)]).cumsum(0)
                (kept,) = known[starts[host_rois[:, 0].long()] + host_matched].nonzero().T
                host_rois, host_matched, kept = host_rois[kept], host_matched[kept], upload(kept, rois.device)
                positives, labels = positives[kept], labels[kept]
            logits = self.mask_head.logits_for(_pool(self.mask_roi_extractor, x, positives), labels)
            masks = self._mask_targets(host_rois, host_matched, truths, rois.device)
            criterion = self.mask_head.loss_mask
            losses["loss_mask"] = (
                criterion(logits, masks, torch.zeros_like(labels)) if len(masks) else logits.sum()
            )
        return losses

    def mask_loss(
        self, x: Sequence[Tensor], sampling_results: list, bbox_feats: Tensor, truths: list[InstanceData]
    ) -> dict[str, Any]:
        """On mmdet's path too, an object without a mask gives no mask loss."""
        if not have_masks(truths).all():
            sampling_results, rows = [*map(copy, sampling_results)], []
            for each, truth in zip(sampling_results, truths, strict=True):
                kept = upload(have_masks([truth]), bbox_feats.device)[each.pos_assigned_gt_inds]
                for name in ("pos_priors", "pos_assigned_gt_inds", "pos_gt_labels"):
                    setattr(each, name, getattr(each, name)[kept])
                rows.append(F.pad(kept, (0, len(each.neg_priors)), value=True))
            bbox_feats = bbox_feats[torch.cat(rows)]
        return super().mask_loss(x, sampling_results, bbox_feats, truths)

    def _sample(self, proposals: PaddedBoxes, objects: PaddedBoxes) -> tuple[Tensor, Tensor]:
        """On the host, the sampled RoIs with all positives first, and the positives' objects."""
        boxes, matches = proposals.boxes, match(self.bbox_assigner, proposals, objects)
        if self.bbox_sampler.add_gt_as_proposals:
            themselves = torch.arange(objects.boxes.shape[1], device=boxes.device)
            themselves = themselves.where(objects.valid, IGNORED)
            boxes, matches = torch.cat([objects.boxes, boxes], 1), torch.cat([themselves, matches], 1)
        chosen, matched = sample(self.bbox_sampler, matches)
        # The heads' work grows with the number of positives, which is worth one wait to learn.
        rows = torch.cat([matched[..., None], gather_boxes(boxes, chosen)], dim=2).flatten(0, 1).cpu()
        (positives,), (negatives,) = (rows[:, 0] >= 0).nonzero().T, (rows[:, 0] == BACKGROUND).nonzero().T
        order = torch.cat([positives, negatives])
        rois = torch.cat([order[:, None] // chosen.shape[1], rows[order, 1:]], dim=1)
        return rois, rows[positives, 0].long()

    def _mask_targets(
        self, rois: Tensor, matched: Tensor, truths: Sequence[InstanceData], device: torch.device
    ) -> Tensor:
        targets = []
        for image, truth in enumerate(truths):
            own = rois[:, 0] == image
            targets.append(mask_targets(rois[own, 1:], matched[own], truth.masks, self.train_cfg, device))
        return torch.cat(targets)

    def box_losses(self, features: Tensor, labels: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Takes a label and a target for every RoI, so that no size depends on the number of positives."""
        head, count = self.bbox_head, features.shape[0]
        logits, deltas = head(features)
        positive = (labels < head.num_classes)[:, None]
        if not head.reg_class_agnostic:
            deltas = gather_boxes(deltas.unflatten(1, (-1, 4)), labels[:, None] * positive)[:, 0]
        deltas = deltas.where(positive, 0)  # as the background's targets are
        return dict(
            loss_cls=head.loss_cls(logits, labels, avg_factor=max(count, 1)),
            acc=accuracy(logits, labels),
            loss_bbox=head.loss_bbox(deltas, targets, avg_factor=count) if count else deltas.sum(),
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
        if not (
            self.has_standard_box_head() and rcnn_test_cfg and is_greedy_nms(rcnn_test_cfg) and any(counts)
        ):
            return super().predict_bbox(x, batch_img_metas, rpn_results_list, rcnn_test_cfg, rescale)
        rois = bbox2roi(proposals)
        outputs = [part.detach().split(counts) for part in head(_pool(self.bbox_roi_extractor, x, rois))]
        logits, deltas = (pad_sequence(part, batch_first=True) for part in outputs)
        candidates = PaddedBoxes(*(part[:, : max(counts)] for part in pad_boxes(proposals)))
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

    def supports_batched_loss(self) -> bool:
        standard_masks = not self.with_mask or (
            isinstance(self.mask_head, FCNMaskHead) and type(self.mask_head.loss_mask) is CrossEntropyLoss
        )
        standard_sampling = is_max_iou_sampling(self.bbox_assigner, self.bbox_sampler, self.train_cfg)
        return (
            standard_masks
            and standard_sampling
            and self.has_standard_box_head()
            and not self.bbox_head.reg_decoded_bbox
        )

    def has_standard_box_head(self) -> bool:
        head = self.bbox_head
        return (
            type(head) is Shared2FCBBoxHead
            and is_delta_coder(head.bbox_coder)
            and type(head.loss_cls) is CrossEntropyLoss
            and head.with_cls
            and head.with_reg
            and not self.with_shared_head
        )


def _pool(extractor: Any, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    return extractor(maps[: extractor.num_inputs], rois)
