"""The light detector's loss on plain tensors. No shape depends on a value, so the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.models.detection.light_heads import STRIDE, Cells, points_in
from densevit.models.detection.sampling import gather_boxes
from densevit.models.detr.boxes import xyxy_to_cxcywh
from densevit.ops.box_distances import box_distances

BOX_WEIGHT = 2.0
# An object's cells lie in an ellipse of half its box's size. Its radii are kept within these, in pixels.
LEAST_RADIUS, MOST_RADIUS = 1.25 * STRIDE, 3.0 * STRIDE


class Assignment(NamedTuple):
    """For each cell, [batch, cells]."""

    objects: Tensor  # the index of its object within the image
    shares: Tensor  # 1 for that object's most central cell, less for its others, and 0 for background
    weights: Tensor  # its part in the box loss


class CellLoss(nn.Module):
    """FCOS's centre sampling, quality focal loss (arXiv 2006.04388) and GIoU."""

    compiled_methods = ("forward",)  # not `assign`, whose shapes follow the number of objects

    @torch.no_grad()
    def assign(self, centres: Tensor, boxes: Tensor, labels: Tensor) -> Assignment:
        """`boxes` are [batch, objects, 4], and `labels` are -1 where they are padding.

        A cell that several objects want goes to the one for which it is most central.
        """
        middles, sizes = xyxy_to_cxcywh(boxes)[..., None].chunk(2, dim=2)
        # Cells stay inside the box if they can, but an object smaller than a cell has the nearest one.
        radii = torch.minimum(
            (sizes / 4).clamp(LEAST_RADIUS, MOST_RADIUS), (sizes / 2).clamp(min=0.75 * STRIDE)
        )
        distances = ((centres.T - middles) / radii).square().sum(2).masked_fill(labels[..., None] < 0, 1)
        objects = distances.min(1).indices
        is_own = objects[:, None] == torch.arange(boxes.shape[1], device=boxes.device)[:, None]
        nearness = (-distances).exp() * (is_own & (distances < 1))  # [batch, objects, cells]
        shares = nearness / nearness.amax(2, keepdim=True).clamp(min=1e-6)
        weights = nearness / nearness.sum(2, keepdim=True).clamp(min=1e-6).sqrt()
        return Assignment(objects, shares.sum(1), weights.sum(1))

    def forward(self, cells: Cells, boxes: Tensor, labels: Tensor, weights: Tensor) -> dict[str, Tensor]:
        """Takes the box, label and weight that each cell was assigned. Its score should be its box's IoU."""
        logits, is_object = cells.logits, weights > 0
        _, giou, iou = box_distances(*(xyxy_to_cxcywh(each).movedim(2, 0) for each in (cells.boxes, boxes)))
        classes = labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
        wanted = classes * (iou.detach() * is_object)[..., None]
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return dict(
            loss_cls=(entropy * (logits.sigmoid() - wanted).square()).sum() / is_object.sum().clamp(min=1),
            loss_bbox=BOX_WEIGHT * ((1 - giou) * weights).sum() / weights.sum().clamp(min=1e-6),
        )

    def of(self, cells: Cells, boxes: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], Assignment]:
        given = self.assign(cells.centres, boxes, labels)
        own = gather_boxes(boxes, given.objects), labels.gather(1, given.objects)
        return self(cells, *own, given.weights), given


def masks_in_boxes(masks: Tensor, indices: Tensor, boxes: Tensor) -> Tensor:
    """Of `masks` [objects, H, W], those at `indices` [...] as they lie in `boxes` [..., 4]: [..., 28, 28]."""
    x, y = (at.floor().long() for at in points_in(boxes))
    column, row = x.clamp(0, masks.shape[2] - 1), y.clamp(0, masks.shape[1] - 1)
    return masks[indices[..., None, None], row, column] * ((column == x) & (row == y))
