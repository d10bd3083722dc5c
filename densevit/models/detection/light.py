"""The detector of `densevit train detection`."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from mmdet.models.detectors import BaseDetector
from mmdet.registry import MODELS as HOST_MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from densevit.models.detection.graphs import Candidates, padded
from densevit.models.detection.light_heads import MASK_STRIDE, STRIDE, BoxMaskHead, CellHead, Cells
from densevit.models.detection.light_loss import Assignment, CellLoss, masks_in_boxes
from densevit.models.detection.sampling import gather_boxes, have_masks
from densevit.models.detection.suppression import image_limits
from densevit.models.light import WIDTHS, Light
from densevit.ops.overlaps import nms_mask, pairwise_iou
from densevit.ops.paste_masks import paste_masks
from densevit.ops.upload import upload
from densevit.registry import MODELS

TEST_CFG = dict(nms_pre=1000, score_thr=0.01, iou_thr=0.6, max_per_img=100)
VOTING_IOU = 0.75
MASK_WEIGHT = 2.0
PIXELS_PER_MASK = 64**2  # training draws one mask for this much of the input


@MODELS.register_module()
class LightDetector(Light, BaseDetector):
    """A backbone, a `DetailDecoder` of these `widths`, a `CellHead`, and if `mask_head` a `BoxMaskHead`."""

    class_argument = "num_classes"
    fixed_counts = True

    def __init__(
        self,
        backbone: Mapping[str, Any],
        num_classes: int = 80,
        widths: tuple[int, ...] = WIDTHS,
        mask_head: bool = False,
        test_cfg: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        self.num_classes = num_classes
        self.test_cfg: dict[str, Any] = TEST_CFG | dict(test_cfg or {})
        self.backbone = HOST_MODELS.build(backbone)
        self.add_decoder(widths, (STRIDE, MASK_STRIDE) if mask_head else (STRIDE,))
        self.head = CellHead(widths[0], widths[1], num_classes)
        self.mask_head = BoxMaskHead(*widths[1:3]) if mask_head else None
        self.criterion = CellLoss()

    def _forward(self, images: Tensor, samples: list[DetDataSample] | None = None) -> tuple[Tensor, Tensor]:
        """Every cell's logits and box."""
        return self.head(*self.extract_feat(images)[:2])[:2]

    def loss(self, images: Tensor, samples: list[DetDataSample]) -> dict[str, Tensor]:
        levels, truths = self.extract_feat(images), [sample.gt_instances for sample in samples]
        cells = self.head(*levels[:2])
        most = max(1, *map(len, truths))
        boxes = [F.pad(get_box_tensor(each.bboxes), (0, 0, 0, most - len(each))) for each in truths]
        labels = [F.pad(each.labels, (0, most - len(each)), value=-1) for each in truths]
        with torch.autocast(images.device.type, enabled=False):
            losses, given = self.criterion.of(cells, torch.stack(boxes), torch.stack(labels))
        if self.mask_head:
            losses["loss_mask"] = self._mask_loss(images, levels[2], cells, given, truths)
        return losses

    def _mask_loss(
        self, images: Tensor, level: Tensor, cells: Cells, given: Assignment, truths: list[InstanceData]
    ) -> Tensor:
        """In the predicted boxes of the cells with the largest shares, which are each object's best first."""
        assert self.mask_head
        height, width = images.shape[2:]
        *starts, count = accumulate(map(len, truths), initial=0)
        objects = given.objects + upload(starts, images.device)[:, None]
        known = upload([*have_masks(truths).tolist(), False], images.device)[objects]
        shares, chosen = (given.shares * known).topk(max(1, height * width // PIXELS_PER_MASK), dim=1)
        boxes = gather_boxes(cells.boxes.detach(), chosen)
        logits = self.mask_head(level, _rows(cells.features, chosen), boxes)
        masks = torch.zeros(count + 1, height, width, dtype=torch.uint8, pin_memory=images.is_cuda)
        for start, truth in zip(starts, truths, strict=True):
            own = truth.masks.to_ndarray()[:, :height, :width]
            masks.numpy()[start : start + len(own), : own.shape[1], : own.shape[2]] = own
        indices = objects.gather(1, chosen)
        wanted = masks_in_boxes(upload(masks, images.device), indices, boxes).to(logits.dtype)
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none").mean((2, 3))
        return MASK_WEIGHT * (entropy * (shares > 0)).sum() / (shares > 0).sum().clamp(min=1)

    def detect(self, images: Tensor, limits: Tensor, score_thr: float | None = None) -> dict[str, Tensor]:
        """`max_per_img` boxes, scores, labels and any masks within the boxes, for each image. Best first.

        `limits` [batch, 1, 4] are the images' ends. Spare rows have a score of 0.
        """
        levels, settings = self.extract_feat(images), self.test_cfg
        cells = self.head(*levels[:2])
        is_inside = (cells.centres < limits[..., :2]).all(2, keepdim=True)
        candidates = max(settings["nms_pre"], settings["max_per_img"])
        # The padding gives a small image as many candidates as any other.
        scores, best = F.pad((cells.logits.sigmoid() * is_inside).flatten(1), (0, candidates)).topk(
            candidates
        )
        best = best * (scores > 0)
        places, labels = best // self.num_classes, best % self.num_classes
        boxes = gather_boxes(cells.boxes, places)
        visible = torch.minimum(boxes.clamp(min=0), limits)
        least = settings["score_thr"] if score_thr is None else score_thr
        classes = labels.masked_fill(scores <= least, -1)
        kept = scores * nms_mask(visible, classes, settings["iou_thr"])
        kept, best = kept.topk(settings["max_per_img"])
        found = dict(boxes=_voted(visible, scores, labels, best), scores=kept, labels=labels.gather(1, best))
        if self.mask_head:
            features = _rows(cells.features, places.gather(1, best))
            found["masks"] = self.mask_head(levels[2], features, found["boxes"]).sigmoid()
        return found

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        images, limits = padded(images, self.data_preprocessor)
        found = self.detect(images, limits[None, None], score_thr=0)
        masks = found.pop("masks", None)
        return Candidates(**found).outputs(limits, masks)

    def predict(
        self, images: Tensor, samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        limits = image_limits([sample.metainfo for sample in samples], images.device).float()
        found, results = self.detect(images, limits), []
        for index, count in enumerate((found["scores"] > 0).sum(1).tolist()):
            own, sample = {name: value[index, :count] for name, value in found.items()}, samples[index]
            scale = sample.get("scale_factor", (1, 1)) if rescale else (1, 1)
            boxes = own["boxes"] / upload([*scale] * 2, images.device, torch.float32)
            results.append(InstanceData(bboxes=boxes, scores=own["scores"], labels=own["labels"]))
            if self.mask_head:
                height, width = (sample.ori_shape if rescale else sample.img_shape)[:2]
                results[-1].masks = paste_masks(own["masks"], boxes, height, width, 0.5)
        return self.add_pred_to_datasample(samples, results)


def _voted(boxes: Tensor, scores: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
    """For each of the indices `kept`, the mean of its class's nearly equal boxes (arXiv 1505.01749)."""
    own = gather_boxes(boxes, kept)
    agrees = (pairwise_iou(own, boxes) > VOTING_IOU) & (labels.gather(1, kept)[..., None] == labels[:, None])
    votes = (agrees * scores[:, None].square())[..., None]
    # A sum, as a product of matrices would round the corners under autocast.
    return own + (votes * (boxes[:, None] - own[:, :, None])).sum(2) / votes.sum(2).clamp(min=1e-12)


def _rows(features: Tensor, indices: Tensor) -> Tensor:
    return features.gather(1, indices[..., None].expand(-1, -1, features.shape[2]))
