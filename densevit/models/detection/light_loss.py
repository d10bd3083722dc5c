"""The light detector's loss on plain tensors. No shape depends on a value, so the host never waits."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.models.detection.light_heads import STRIDE, Cells, points_in
from densevit.models.detection.sampling import gather_boxes
from densevit.models.detr.boxes import xyxy_to_cxcywh
from densevit.ops.box_distances import box_distances
from densevit.ops.overlaps import pairwise_iou

CELLS_PER_OBJECT = 9
IOU_POWER, SCORE_POWER, CENTRE_PULL = 4.0, 0.5, 2.0
BOX_WEIGHT = 2.0
_TINY = 1e-30


class Assignment(NamedTuple):
    """For each cell, [batch, cells]."""

    objects: Tensor  # the index of its object within the image
    shares: Tensor  # 1 for that object's best cell, less for its others, and 0 for background
    qualities: Tensor  # the score that it should give


class CellLoss(nn.Module):
    """TOOD's task-aligned assignment (arXiv 2108.07755), quality focal loss (2006.04388) and GIoU."""

    compiled_methods = ("forward",)  # not `assign`, whose shapes follow the number of objects

    @torch.no_grad()
    def assign(self, cells: Cells, boxes: Tensor, labels: Tensor) -> Assignment:
        """`boxes` are [batch, objects, 4], and `labels` are -1 where they are padding.

        An object takes the cells inside it that already predict it best, with a pull to its centre, which
        decides at first. A cell that several objects take goes to the one that its box overlaps most.
        """
        overlaps = pairwise_iou(boxes, cells.boxes) + 1e-3  # [batch, objects, cells], as all below
        scores = cells.logits.mT.sigmoid().gather(1, labels.clamp(min=0)[..., None].expand_as(overlaps))
        centres, sizes = xyxy_to_cxcywh(boxes)[..., None].chunk(2, dim=2)
        # An object smaller than a cell still has the nearest ones.
        across, down = ((cells.centres.T - centres) / (sizes / 2).clamp(min=STRIDE)).square().unbind(2)
        is_inside = (torch.maximum(across, down) < 1) & (labels >= 0)[..., None]
        fits = overlaps**IOU_POWER * scores**SCORE_POWER * (-CENTRE_PULL * (across + down)).exp() * is_inside
        least = fits.topk(min(CELLS_PER_OBJECT, fits.shape[2]), dim=2).values[..., -1:]
        overlaps = overlaps * (fits >= least.clamp(min=_TINY))
        objects = overlaps.max(1).indices
        taken = (overlaps > 0) & (
            objects[:, None] == torch.arange(boxes.shape[1], device=boxes.device)[:, None]
        )
        fits = fits * taken
        shares = fits / fits.amax(2, keepdim=True).clamp(min=_TINY)
        qualities = shares * (overlaps * taken).amax(2, keepdim=True)
        return Assignment(objects, shares.amax(1), qualities.amax(1))

    def forward(self, cells: Cells, boxes: Tensor, labels: Tensor, qualities: Tensor) -> dict[str, Tensor]:
        """Takes the box, label and quality that each cell was assigned."""
        logits, total = cells.logits, qualities.sum().clamp(min=1)
        wanted = (labels[..., None] == torch.arange(logits.shape[2], device=logits.device)) * qualities[
            ..., None
        ]
        entropy = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        giou = box_distances(*(xyxy_to_cxcywh(each).movedim(2, 0) for each in (cells.boxes, boxes)))[1]
        return dict(
            loss_cls=(entropy * (logits.sigmoid() - wanted).square()).sum() / total,
            loss_bbox=BOX_WEIGHT * ((1 - giou) * qualities).sum() / total,
        )

    def of(self, cells: Cells, boxes: Tensor, labels: Tensor) -> tuple[dict[str, Tensor], Assignment]:
        given = self.assign(cells, boxes, labels)
        own = gather_boxes(boxes, given.objects), labels.gather(1, given.objects)
        return self(cells, *own, given.qualities), given


def masks_in_boxes(masks: Tensor, indices: Tensor, boxes: Tensor) -> Tensor:
    """Of `masks` [objects, H, W], those at `indices` [...] as they lie in `boxes` [..., 4]: [..., 28, 28]."""
    x, y = (at.floor().long() for at in points_in(boxes))
    column, row = x.clamp(0, masks.shape[2] - 1), y.clamp(0, masks.shape[1] - 1)
    return masks[indices[..., None, None], row, column] * ((column == x) & (row == y))
