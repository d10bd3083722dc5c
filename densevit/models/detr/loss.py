"""DETR's set loss (Carion et al., 2020, equation 2), for all decoder layers at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from densevit.models.detr.boxes import l1_and_giou
from densevit.models.detr.matcher import HungarianMatcher, Matches, Targets
from densevit.models.detr.parts import build_part
from densevit.registry import MODELS

Matcher = Callable[[Tensor, Tensor, Targets], Matches]


@MODELS.register_module()
class HungarianLoss(nn.Module):
    """Cross-entropy on all queries, and L1 and GIoU on the matched ones. Each layer is matched afresh.

    Args:
        matcher: A config or an instance. The default is the paper's `HungarianMatcher`.
        no_object_weight: The weight in the cross-entropy of a query without an object, against 1 with one.
    """

    compiled_methods = ("terms",)

    def __init__(
        self,
        matcher: Mapping[str, Any] | Matcher | None = None,
        class_weight: float = 1.0,
        bbox_weight: float = 5.0,
        giou_weight: float = 2.0,
        no_object_weight: float = 0.1,
    ) -> None:
        super().__init__()
        self.matcher = HungarianMatcher() if matcher is None else build_part(matcher, TASK_UTILS)
        self.class_weight = class_weight
        self.bbox_weight = bbox_weight
        self.giou_weight = giou_weight
        self.no_object_weight = no_object_weight

    def forward(self, logits: Tensor, boxes: Tensor, targets: Targets) -> dict[str, Tensor]:
        """`logits` is (layers, batch, queries, classes + 1) and `boxes` is (layers, batch, queries, 4).

        The loss is the sum of the entries named loss_*: the last layer's three terms, and in `loss_aux`
        those of all earlier layers. The two errors are the last layer's, for the log.
        """
        divisor = objects_per_rank(len(targets.labels), logits.device)
        matches = self.matcher(logits, boxes, targets)
        return self.terms(logits, boxes, targets.labels, targets.boxes, targets.images, matches, divisor)

    def terms(
        self,
        logits: Tensor,
        boxes: Tensor,
        labels: Tensor,
        true_boxes: Tensor,
        images: Tensor,
        matches: Matches,
        divisor: Tensor,
    ) -> dict[str, Tensor]:
        """The loss for given matches, in fp32."""
        layers, batch, queries, slots = logits.shape
        no_object = slots - 1
        logits, boxes = logits.float().flatten(1, 2), boxes.float().flatten(1, 2)
        matched = images[matches.objects] * queries + matches.queries  # (layers, pairs), among all queries

        classes = labels.new_full((layers, batch * queries), no_object)
        classes = classes.scatter(1, matched, labels[matches.objects])
        weights = torch.where(classes == no_object, self.no_object_weight, 1.0)
        entropy = F.cross_entropy(logits.flatten(0, 1), classes.flatten(), reduction="none").view_as(weights)
        loss_cls = (entropy * weights).sum(1) * (self.class_weight / weights.sum(1).clamp(min=1e-12))

        predicted = boxes.gather(1, matched[..., None].expand(-1, -1, 4))
        l1, giou = l1_and_giou(predicted, true_boxes.float()[matches.objects])
        loss_bbox = l1.sum(1) * (self.bbox_weight / divisor)
        loss_iou = (1 - giou).sum(1) * (self.giou_weight / divisor)

        by_layer = torch.stack([loss_cls, loss_bbox, loss_iou], dim=1)
        losses = dict(zip(("loss_cls", "loss_bbox", "loss_iou"), by_layer[-1].unbind(), strict=True))
        if layers > 1:
            losses["loss_aux"] = by_layer[:-1].sum()
        return losses | _errors(logits[-1].detach(), classes[-1], batch)


def objects_per_rank(count: int, device: torch.device) -> Tensor:
    """The mean number of objects over the ranks, and at least 1. Every rank must call this."""
    mean = torch.full((), count, dtype=torch.float32, device=device)
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(mean)
        mean /= distributed.get_world_size()
    return mean.clamp(min=1)


def _errors(logits: Tensor, classes: Tensor, batch: int) -> dict[str, Tensor]:
    """The percentage of matched queries with a wrong class, and the mean error in an image's object count."""
    no_object = logits.shape[1] - 1
    guesses = logits.argmax(1)
    is_object = classes != no_object
    surplus = (guesses != no_object).float() - is_object.float()
    return {
        "class_error": 100 * (is_object & (guesses != classes)).sum() / is_object.sum().clamp(min=1),
        "cardinality_error": surplus.view(batch, -1).sum(1).abs().mean(),
    }
