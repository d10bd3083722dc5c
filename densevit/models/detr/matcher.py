"""The one-to-one matching of queries to objects (Carion et al., 2020, equation 1)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import unknown_name
from densevit.models.detr.assignment import assign
from densevit.models.detr.masks import Masks, mask_costs
from densevit.ops.box_distances import box_distances
from densevit.ops.upload import upload
from densevit.registry import TASK_UTILS

CLASS_COSTS = ("softmax", "focal")
# Costs are worked out for this many pairs at a time, as each takes some twenty temporary numbers.
PAIRS_AT_ONCE = {"cpu": 2**18, "cuda": 2**23}


class Targets(NamedTuple):
    """The objects of a batch, image after image."""

    labels: Tensor  # (objects,)
    boxes: Tensor  # (objects, 4): cx, cy, w, h as fractions of the unpadded image
    images: Tensor  # (objects,): the image that each is in
    per_image: list[int]  # the host's copy of how many each image has
    masks: Tensor | None = None  # (objects, rows, columns) of 0 and 1, over the area that predictions cover
    has_mask: Tensor | None = None  # (objects,), if some of `masks` are no labels

    @classmethod
    def of(cls, labels: Sequence[Tensor], boxes: Sequence[Tensor]) -> "Targets":
        """Joins one tensor of labels and one of boxes for each image."""
        counts = [of_image.shape[0] for of_image in labels]
        images = upload(np.arange(len(counts)).repeat(counts), boxes[0].device)
        return cls(torch.cat(list(labels)), torch.cat(list(boxes)), images, counts)

    def pairs(self, queries: int, groups: int = 1) -> list[int]:
        """How many matches each image has in a layer with this many queries, all groups together."""
        return [min(count * groups, queries) for count in self.per_image]


class Matches(NamedTuple):
    """In layer l, object `objects[l, i]` of the batch goes to query `queries[l, i]` of its image."""

    objects: Tensor  # (layers, pairs), image after image
    queries: Tensor  # (layers, pairs)


@TASK_UTILS.register_module()
class HungarianMatcher(nn.Module):
    """Finds the cheapest one-to-one assignment, for every image, decoder layer and group of queries.

    A pair costs a weighted sum of a class cost, L1, -GIoU, and the masks' cross-entropy and dice loss.
    An image with more objects than queries leaves its dearest objects out.

    Args:
        class_cost: "softmax" is minus the probability of the object's class. "focal" is what the match adds
            to a sigmoid focal loss with `alpha` and `gamma`.
    """

    compiled_methods = ("costs",)
    sizes_vary = True  # with the number of objects

    def __init__(
        self,
        class_weight: float = 1.0,
        bbox_weight: float = 5.0,
        giou_weight: float = 2.0,
        class_cost: str = "softmax",
        alpha: float = 0.25,
        gamma: float = 2.0,
        mask_weight: float = 0.0,
        dice_weight: float = 0.0,
    ) -> None:
        super().__init__()
        if class_cost not in CLASS_COSTS:
            raise unknown_name("class cost", class_cost, CLASS_COSTS)
        self.class_cost, self.alpha, self.gamma = class_cost, alpha, gamma
        self.class_weight, self.bbox_weight, self.giou_weight = class_weight, bbox_weight, giou_weight
        self.mask_weight, self.dice_weight = mask_weight, dice_weight

    def forward(
        self,
        logits: Tensor,
        boxes: Tensor | None,
        targets: Targets,
        masks: Masks | None = None,
        groups: int = 1,
    ) -> Matches:
        """Takes what `HungarianLoss` does."""
        return solve([self.all_costs(logits, boxes, targets, masks)], targets.per_image, groups)[0]

    def all_costs(
        self, logits: Tensor, boxes: Tensor | None, targets: Targets, masks: Masks | None = None
    ) -> Tensor:
        """(objects, layers, queries), in fp32: each object against the queries of its own image."""
        outputs = logits.detach(), None if boxes is None else boxes.detach()
        limit = PAIRS_AT_ONCE.get(logits.device.type, PAIRS_AT_ONCE["cuda"])
        step = max(limit // (len(logits) * logits.shape[2]), logits.shape[3])  # each repeats the softmax
        if len(targets.labels) <= step:
            costs = self.costs(*outputs, *targets[:3])
        else:
            parts = zip(*(column.split(step) for column in targets[:3]), strict=True)
            costs = torch.cat([self.costs(*outputs, *part) for part in parts])
        if masks is not None and targets.masks is not None and (self.mask_weight or self.dice_weight):
            both = mask_costs(masks, targets.masks, targets.images, targets.per_image)
            entropy, dice = both if targets.has_mask is None else both * targets.has_mask[:, None, None]
            costs = costs + self.mask_weight * entropy + self.dice_weight * dice
        return costs

    def costs(
        self, logits: Tensor, boxes: Tensor | None, labels: Tensor, true_boxes: Tensor, images: Tensor
    ) -> Tensor:
        """The part of `all_costs` that classes and boxes make up."""
        if self.class_cost == "softmax":
            costs = logits.float().softmax(-1).permute(1, 3, 0, 2)[images, labels] * -self.class_weight
        else:
            own = logits.permute(1, 3, 0, 2)[images, labels].float()
            costs = focal_change(own, self.alpha, self.gamma) * self.class_weight
        if boxes is None:
            return costs
        predicted = boxes.float().permute(3, 1, 0, 2).contiguous().index_select(1, images)
        l1, giou, _ = box_distances(predicted, true_boxes.float().T[..., None, None])
        return costs.add(l1, alpha=self.bbox_weight).sub(giou, alpha=self.giou_weight)


def focal_miss(logits: Tensor, gamma: float) -> Tensor:
    """The focal loss of logits whose answer is no: -p^gamma log(1 - p)."""
    return logits.sigmoid() ** gamma * F.softplus(logits)


def focal_change(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    """What the focal loss of each logit gains when its answer turns from no to yes."""
    return alpha * focal_miss(-logits, gamma) - (1 - alpha) * focal_miss(logits, gamma)


def solve(costs: Sequence[Tensor], per_image: Sequence[int], groups: int = 1) -> list[Matches]:
    """The matches for each (objects, layers, queries) tensor of costs, with one wait for the device."""
    if len(costs) == 1:
        on_host = [costs[0].cpu()]
    else:
        parts = torch.cat([part.flatten() for part in costs]).cpu().split([part.numel() for part in costs])
        on_host = [part.view(like.shape) for part, like in zip(parts, costs, strict=True)]
    return [
        Matches(*upload(assign(part.numpy(), per_image, groups), costs[0].device).unbind())
        for part in on_host
    ]


def denoising_matches(targets: Targets, layers: int, groups: int, group_size: int) -> Matches:
    """Denoising queries need no matching: in each group, query i is a noisy copy of its image's object i."""
    places = np.concatenate([np.arange(count) for count in targets.per_image])
    queries = places[:, None] + group_size * np.arange(groups)
    pairs = np.stack([np.arange(len(places)).repeat(groups), queries.ravel()])
    return Matches(*upload(pairs[:, None].repeat(layers, axis=1), targets.labels.device))
