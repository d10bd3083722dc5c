"""Anchor-based detection as exported graphs compute it: with as many candidates in every image.

Boxes below `score_thr` are not left out, since they cannot suppress a better one. The reader drops them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from mmdet.models.task_modules import AnchorGenerator
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.models.detection.box_coding import clip, decode, is_delta_coder
from densevit.models.detection.sampling import gather_boxes
from densevit.models.detection.suppression import is_greedy_nms
from densevit.ops.overlaps import nms_mask

MOST_CANDIDATES = 3800  # TensorRT's TopK gives fewer than 3,840
EMPTY = -1e4  # the score or logit of a slot that holds nothing


class Candidates(NamedTuple):
    """Each is [batch, N, ...], best first. Boxes are corners in pixels."""

    boxes: Tensor
    scores: Tensor
    labels: Tensor

    def best(self, count: int) -> "Candidates":
        scores, chosen = _top(self.scores, count)
        return Candidates(gather_boxes(self.boxes, chosen), scores, self.labels.gather(1, chosen))

    def larger_than(self, side: float) -> Tensor:
        sizes = self.boxes[..., 2:] - self.boxes[..., :2]
        return torch.minimum(sizes[..., 0], sizes[..., 1]) > side

    def suppressed(self, cfg: Any) -> "Candidates":
        valid = (self.scores > EMPTY) & self.larger_than(cfg.get("min_bbox_size", -1))
        kept = nms_mask(self.boxes, torch.where(valid, self.labels, -1), cfg["nms"]["iou_threshold"])
        return self._replace(scores=torch.where(kept, self.scores, EMPTY))

    def outputs(self, limits: Tensor, masks: Tensor | None = None) -> dict[str, Tensor]:
        """An empty slot is all zeros."""
        filled = self.scores > 0
        boxes = self.boxes / limits * filled[..., None]
        found = dict(boxes=boxes, scores=self.scores.relu(), labels=self.labels * filled)
        return found if masks is None else found | dict(masks=masks * filled[..., None, None])


def padded(images: Tensor, preprocessor: Any) -> tuple[Tensor, Tensor]:
    """Normalised images as `preprocessor` pads them, and the largest value of each of a box's coordinates."""
    height, width = images.shape[2:]
    step = getattr(preprocessor, "pad_size_divisor", 1)
    below, right = ((side + step - 1) // step * step - side for side in (height, width))
    limits = torch.tensor([1.0, 0, 1, 0]) * width + torch.tensor([0.0, 1, 0, 1]) * height
    value = getattr(preprocessor, "pad_value", 0)
    return F.pad(images, (0, right, 0, below), value=value) if step > 1 else images, limits


def proposals(head: Any, maps: Sequence[Tensor], limits: Tensor, cfg: Any) -> Candidates:
    """An RPN's, with logits for scores. Each level is suppressed by itself."""
    levels = _by_level(head, maps, limits, cfg)
    return _joined([level.suppressed(cfg) for level in levels]).best(cfg["max_per_img"])


def dense_detections(head: Any, maps: Sequence[Tensor], limits: Tensor, cfg: Any) -> Candidates:
    """A RetinaNet's."""
    clips_last = cfg.get("clip_after_nms")
    found = _joined(_by_level(head, maps, None if clips_last else limits, cfg)).best(MOST_CANDIDATES)
    found = found.suppressed(cfg).best(cfg["max_per_img"])
    if clips_last:
        found = found._replace(boxes=clip(found.boxes, limits))
        found = found._replace(scores=torch.where(found.larger_than(0), found.scores, EMPTY))
        found = found.best(cfg["max_per_img"])
    return found._replace(scores=found.scores.sigmoid())


def refined_detections(
    head: Any, features: Tensor, given: Candidates, limits: Tensor, cfg: Any
) -> Candidates:
    """A box head's, from the features of all images' proposals."""
    _require(is_greedy_nms(cfg))
    batch, count, classes = given.scores.shape[0], int(given.scores.shape[1]), head.num_classes
    logits, deltas = head(features)
    scores = logits.softmax(1)[:, :classes].reshape(batch, count, classes)
    scores = torch.where(given.scores[..., None] > EMPTY, scores, EMPTY)
    scores, chosen = _top(scores.flatten(1), min(MOST_CANDIDATES, count * classes))
    sources = chosen // classes
    deltas = gather_boxes(deltas.reshape(batch, -1, 4), sources if head.reg_class_agnostic else chosen)
    boxes = decode(head.bbox_coder, gather_boxes(given.boxes, sources), deltas, limits)
    return Candidates(boxes, scores, chosen - sources * classes).suppressed(cfg).best(cfg["max_per_img"])


def pooled(extractor: Any, maps: Sequence[Tensor], boxes: Tensor) -> Tensor:
    images = torch.arange(boxes.shape[0]).float()[:, None, None] + torch.zeros_like(boxes[..., :1])
    return extractor(maps[: extractor.num_inputs], torch.cat([images, boxes], dim=2).flatten(0, 1))


def _by_level(head: Any, maps: Sequence[Tensor], limits: Tensor | None, cfg: Any) -> list[Candidates]:
    """Each level's `nms_pre` best pairs of an anchor and a class, with their logits."""
    generator, count, classes = head.prior_generator, cfg.get("nms_pre", -1), head.cls_out_channels
    standard = type(generator) is AnchorGenerator and head.use_sigmoid_cls
    _require(standard and is_delta_coder(head.bbox_coder, limits is not None))
    _require(is_greedy_nms(cfg) and count > 0)
    levels = []
    for logits, deltas, bases, stride in zip(
        *head(maps), generator.base_anchors, generator.strides, strict=True
    ):
        batch, _, _, width = logits.shape
        logits = logits.permute(0, 2, 3, 1).reshape(batch, -1, classes)
        # The best pairs belong to the anchors whose own best are best, and those are far fewer to sort.
        scores, anchors = _top(logits.amax(2), count)
        labels = torch.zeros_like(anchors)
        if classes > 1:
            logits = logits.gather(1, anchors[..., None].expand(-1, -1, classes))
            scores, pairs = torch.where(scores[..., None] > EMPTY, logits, EMPTY).flatten(1).topk(count)
            anchors, labels = anchors.gather(1, pairs // classes), pairs - pairs // classes * classes
        pixels = anchors // len(bases)
        rows = pixels // width
        origins = torch.stack([(pixels - rows * width) * stride[0], rows * stride[1]] * 2, dim=2).float()
        priors = bases[anchors - pixels * len(bases)] + origins
        deltas = gather_boxes(deltas.permute(0, 2, 3, 1).reshape(batch, -1, 4), anchors)
        levels.append(Candidates(decode(head.bbox_coder, priors, deltas, limits), scores, labels))
    return levels


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best `count` of each row, however few it has. An empty slot points at the first."""
    best, chosen = F.pad(scores, (0, count), value=EMPTY).topk(count)
    return best, chosen * (best > EMPTY)


def _joined(parts: Sequence[Candidates]) -> Candidates:
    return Candidates(*(torch.cat(field, dim=1) for field in zip(*parts, strict=True)))


def _require(usual: bool) -> None:
    if not usual:
        raise UserError(
            "A detector exports with mmdet's usual anchors, box coding and greedy NMS, and with nms_pre and "
            "max_per_img set. Use those, or add --backbone-only."
        )
