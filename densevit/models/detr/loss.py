"""The set loss of the DETR family (Carion et al., 2020, equation 2), for all decoder layers at once."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from mmengine.registry import TASK_UTILS
from torch import Tensor, distributed, nn
from torch.nn import functional as F

from densevit.errors import UserError, unknown_name
from densevit.models.build import build_part
from densevit.models.detr.masks import Masks, mask_losses
from densevit.models.detr.matcher import HungarianMatcher, Matches, Targets, focal_change, focal_miss
from densevit.ops.box_distances import box_distances
from densevit.registry import MODELS

CLASS_LOSSES = ("softmax", "focal", "iou_aware")
Terms = dict[str, Tensor]


@MODELS.register_module()
class HungarianLoss(nn.Module):
    """A class loss on all queries, and box and mask losses on the matched ones. Each layer is matched afresh.

    Args:
        matcher: A config or an instance. The default is a `HungarianMatcher` with the paper's box costs, the
            class cost that suits `class_loss`, and the masks' weights.
        no_object_weight: The weight under "softmax" of a query without an object, against 1 with one.
        class_loss: "softmax" is cross-entropy, with no-object as a last class. The others have a sigmoid for
            each class: "focal" (Lin et al., 2017), and "iou_aware" (Cai et al., 2023), whose target for a
            matched query is probability^alpha * IoU^(1 - alpha).
    """

    compiled_methods = ("terms",)
    sizes_vary = True  # with the number of objects

    def __init__(
        self,
        matcher: Mapping[str, Any] | Callable[..., Matches] | None = None,
        class_weight: float = 1.0,
        bbox_weight: float = 5.0,
        giou_weight: float = 2.0,
        no_object_weight: float = 0.1,
        class_loss: str = "softmax",
        alpha: float = 0.25,
        gamma: float = 2.0,
        mask_weight: float = 0.0,
        dice_weight: float = 0.0,
    ) -> None:
        super().__init__()
        if class_loss not in CLASS_LOSSES:
            raise unknown_name("class loss", class_loss, CLASS_LOSSES)
        if matcher is None:
            cost = "softmax" if class_loss == "softmax" else "focal"
            matcher = HungarianMatcher(class_cost=cost, mask_weight=mask_weight, dice_weight=dice_weight)
        self.matcher = build_part(matcher, TASK_UTILS)
        self.class_loss, self.alpha, self.gamma = class_loss, alpha, gamma
        self.class_weight, self.no_object_weight = class_weight, no_object_weight
        self.bbox_weight, self.giou_weight = bbox_weight, giou_weight
        self.mask_weight, self.dice_weight = mask_weight, dice_weight

    def forward(
        self,
        logits: Tensor,
        boxes: Tensor | None,
        targets: Targets,
        masks: Masks | None = None,
        groups: int = 1,
        count: int | None = None,
    ) -> Terms:
        """`logits` is (layers, batch, queries, classes) and `boxes` is (layers, batch, queries, 4).

        The queries are `groups` equal runs, each matched to all objects (Chen et al., 2023). Sums
        over matches are divided by the number of objects in all groups, or else by `count`.

        The loss is the sum of the entries named loss_*: the last layer's terms, and in `loss_aux` those of
        all earlier layers. The two errors are the last layer's, for the log.
        """
        if masks is not None and targets.masks is None:
            raise UserError(
                "This model learns masks, and its data gives none. Load them with with_mask=True."
            )
        pairs = targets.pairs(logits.shape[2], groups)
        divisor = objects_per_rank(len(targets.labels) * groups if count is None else count, logits.device)
        extras = () if masks is None and groups == 1 else (masks, groups)
        matches = self.matcher(logits, boxes, targets, *extras)
        terms, errors = self.terms(logits, boxes, *targets[:3], matches, divisor)
        if masks is not None and targets.masks is not None:
            matched = targets.images[matches.objects] * logits.shape[2] + matches.queries
            each = mask_losses(masks, targets.masks, matches.objects, matched, pairs)
            each = each if targets.has_mask is None else each * targets.has_mask[matches.objects]
            entropy, dice = each.sum(2) / divisor
            terms |= dict(loss_mask=self.mask_weight * entropy, loss_dice=self.dice_weight * dice)
        return last_and_earlier(terms) | errors

    def terms(
        self,
        logits: Tensor,
        boxes: Tensor | None,
        labels: Tensor,
        true_boxes: Tensor,
        images: Tensor,
        matches: Matches,
        divisor: Tensor,
    ) -> tuple[Terms, Terms]:
        """For given matches, in fp32: each layer's class and box terms, and the last layer's errors."""
        _, batch, queries, _ = logits.shape
        logits, labels = logits.float().flatten(1, 2), labels.take(matches.objects)
        share = divisor.reciprocal()
        matched = matches.queries.add(images.take(matches.objects), alpha=queries)  # among all of a layer's
        terms, iou = {}, None
        if boxes is not None:
            predicted = boxes.float().flatten(1, 2).permute(2, 0, 1).gather(2, matched.expand(4, -1, -1))
            l1, giou, iou = box_distances(predicted, true_boxes.float()[matches.objects].permute(2, 0, 1))
            terms["loss_bbox"] = l1.sum(1) * (share * self.bbox_weight)
            terms["loss_iou"] = (1 - giou).sum(1) * (share * self.giou_weight)
        if self.class_loss == "softmax":
            loss_cls = self._cross_entropy(logits, matched, labels)
        else:
            loss_cls = self._sigmoid_loss(logits, matched, labels, iou) * (share * self.class_weight)
        errors = self._errors(logits.detach()[-1], matched[-1], labels[-1], batch)
        return dict(loss_cls=loss_cls) | terms, errors

    def _cross_entropy(self, logits: Tensor, matched: Tensor, labels: Tensor) -> Tensor:
        """Each layer's weighted mean."""
        layers, queries, slots = logits.shape
        classes = labels.new_full((layers, queries), slots - 1).scatter_(1, matched, labels)
        weights = logits.new_full((layers, queries), self.no_object_weight).scatter_(1, matched, 1.0)
        weights *= -self.class_weight / weights[0].sum().clamp(min=1e-12)
        return (logits.log_softmax(2).gather(2, classes[..., None]) * weights[..., None]).sum((1, 2))

    def _sigmoid_loss(self, logits: Tensor, matched: Tensor, labels: Tensor, iou: Tensor | None) -> Tensor:
        """Each layer's sum: as if every answer were no, and then the change for the matched ones."""
        misses = focal_miss(logits, self.gamma).sum((1, 2))
        own = logits.flatten(1).gather(1, matched * logits.shape[2] + labels)
        if self.class_loss == "focal" or iou is None:
            return (1 - self.alpha) * misses + focal_change(own, self.alpha, self.gamma).sum(1)
        quality = (own.detach().sigmoid() ** self.alpha * iou.detach() ** (1 - self.alpha)).clamp(min=0.01)
        return misses + (F.softplus(own) - quality * own - focal_miss(own, self.gamma)).sum(1)

    def _errors(self, logits: Tensor, matched: Tensor, labels: Tensor, batch: int) -> Terms:
        """The percentage of matched queries with a wrong class, and the mean error in an image's count."""
        best, guesses = logits.max(1)
        found = guesses != logits.shape[1] - 1 if self.class_loss == "softmax" else best > 0
        surplus = found.float().index_add_(0, matched, best.new_ones(matched.shape), alpha=-1)
        return {
            "class_error": (guesses.take(matched) != labels).sum() * 100 / max(labels.shape[0], 1),
            "cardinality_error": surplus.view(batch, logits.shape[0] // batch).sum(1).abs().mean(),
        }


def last_and_earlier(terms: Terms, prefix: str = "") -> Terms:
    """From each term's value in every layer, to its value in the last, and the sum of all the rest."""
    values = torch.stack(list(terms.values()), dim=1).flatten()
    earlier, last = values.split_with_sizes([values.shape[0] - len(terms), len(terms)])
    losses = dict(zip(terms, last.unbind(), strict=True))
    if earlier.shape[0]:
        losses["loss_aux"] = earlier.sum()
    return {prefix + name: value for name, value in losses.items()}


def objects_per_rank(count: int, device: torch.device) -> Tensor:
    """The mean number of objects over the ranks, and at least 1. Every rank must call this."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return torch.full((), max(count, 1), dtype=torch.float32, device=device)
    total = torch.full((), count, dtype=torch.float32, device=device)
    distributed.all_reduce(total)
    return (total / distributed.get_world_size()).clamp(min=1)
