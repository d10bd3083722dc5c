"""The one-to-one matching of queries to objects (Carion et al., 2020, equation 1)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from densevit.models.detr.boxes import l1_and_giou
from densevit.ops.upload import upload
from densevit.registry import TASK_UTILS


class Targets(NamedTuple):
    """The objects of a batch, image after image."""

    labels: Tensor  # (objects,)
    boxes: Tensor  # (objects, 4): cx, cy, w, h as fractions of the unpadded image
    images: Tensor  # (objects,): the image that each is in
    per_image: list[int]  # the host's copy of how many each image has

    @classmethod
    def of(cls, labels: Sequence[Tensor], boxes: Sequence[Tensor]) -> "Targets":
        """Joins one tensor of labels and one of boxes for each image."""
        counts = [len(of_image) for of_image in labels]
        images = upload(np.repeat(np.arange(len(counts)), counts), boxes[0].device)
        return cls(torch.cat(list(labels)), torch.cat(list(boxes)), images, counts)


class Matches(NamedTuple):
    """In layer l, object `objects[l, i]` of the batch goes to query `queries[l, i]` of its image."""

    objects: Tensor  # (layers, pairs)
    queries: Tensor  # (layers, pairs)


@TASK_UTILS.register_module()
class HungarianMatcher(nn.Module):
    """Finds the cheapest one-to-one assignment, for every image and decoder layer.

    A pair costs `bbox_weight * L1 - giou_weight * GIoU - class_weight * probability of the object's class`.
    An image with more objects than queries leaves its dearest objects out.
    """

    compiled_methods = ("costs",)

    def __init__(self, class_weight: float = 1.0, bbox_weight: float = 5.0, giou_weight: float = 2.0) -> None:
        super().__init__()
        self.class_weight = class_weight
        self.bbox_weight = bbox_weight
        self.giou_weight = giou_weight

    def forward(self, logits: Tensor, boxes: Tensor, targets: Targets) -> Matches:
        """`logits` is (layers, batch, queries, classes + 1) and `boxes` is (layers, batch, queries, 4)."""
        costs = self.costs(logits.detach(), boxes.detach(), targets.labels, targets.boxes, targets.images)
        pairs = assign(costs.cpu().numpy(), targets.per_image)  # the one wait for the device
        return Matches(*upload(pairs, logits.device))

    def costs(
        self, logits: Tensor, boxes: Tensor, labels: Tensor, true_boxes: Tensor, images: Tensor
    ) -> Tensor:
        """(objects, layers, queries), in fp32: each object against the queries of its own image."""
        probabilities = logits.float().softmax(-1).permute(1, 3, 0, 2)[images, labels]
        l1, giou = l1_and_giou(boxes.float().transpose(0, 1)[images], true_boxes.float()[:, None, None])
        return self.bbox_weight * l1 - self.giou_weight * giou - self.class_weight * probabilities


def assign(costs: np.ndarray, per_image: Sequence[int]) -> np.ndarray:
    """Solves (objects, layers, queries) costs, giving (2, layers, pairs): the objects, and their queries."""
    # scipy refuses NaN. Any matching will do for such outputs, as their gradients make the step be skipped.
    costs = np.where(np.isfinite(costs), costs, 0)
    starts = np.cumsum([0, *per_image])
    solved = []
    for start, count in zip(starts, per_image, strict=False):
        layers = costs[start : start + count].swapaxes(0, 1)
        pairs = np.stack([linear_sum_assignment(layer) for layer in layers], axis=1)
        pairs[0] += start
        solved.append(pairs)
    return np.concatenate(solved, axis=2)
