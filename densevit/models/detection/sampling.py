"""mmdet's MaxIoUAssigner and RandomSampler for a padded batch, with no wait for the device."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from mmdet.models.task_modules import BboxOverlaps2D, MaxIoUAssigner, RandomSampler
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from densevit.ops.overlaps import pairwise_iou
from densevit.ops.upload import upload

# A candidate's match is the index of an object, or one of these.
BACKGROUND, IGNORED = -1, -2
PAIRS_AT_ONCE = 2**24


class PaddedBoxes(NamedTuple):
    """Each image's boxes, padded to one length of at least 1."""

    boxes: Tensor  # [batch, N, 4]
    valid: Tensor  # [batch, N]


def pad_boxes(boxes: Sequence[Tensor]) -> PaddedBoxes:
    batch = F.pad(pad_sequence(list(boxes), batch_first=True).float(), (0, 0, 0, 1))
    counts = upload([[len(image)] for image in boxes], batch.device)
    return PaddedBoxes(batch, torch.arange(batch.shape[1], device=batch.device) < counts)


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """[batch, N, 4] at [batch, M] indices."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))


def is_max_iou(assigner: Any) -> bool:
    """Whether `match` stands for this assigner."""
    return (
        type(assigner) is MaxIoUAssigner
        and type(assigner.iou_calculator) is BboxOverlaps2D
        and assigner.iou_calculator.dtype is None
        and isinstance(assigner.neg_iou_thr, float)
        and assigner.gt_max_assign_all
        and assigner.ignore_iof_thr <= 0
        and assigner.gpu_assign_thr <= 0
        and assigner.perm_repeat_gt_cfg is None
    )


def is_max_iou_sampling(assigner: Any, sampler: Any, train_cfg: Any) -> bool:
    """Whether `match` and `sample` stand for this assigner and sampler."""
    is_random = type(sampler) is RandomSampler and sampler.neg_pos_ub < 0
    return is_max_iou(assigner) and is_random and train_cfg["pos_weight"] <= 0


def match(assigner: MaxIoUAssigner, candidates: PaddedBoxes, objects: PaddedBoxes) -> Tensor:
    """Each candidate's match, [batch, N]. A few objects are taken at a time, which bounds the memory."""
    step = max(PAIRS_AT_ONCE // candidates.valid.numel(), 1)
    best, nearest, claims = _match_part(assigner, candidates, objects, 0, step)
    for start in range(step, objects.valid.shape[1], step):
        top, index, later_claims = _match_part(assigner, candidates, objects, start, start + step)
        nearest = nearest.where(best >= top, index + start)
        best, claims = best.maximum(top), claims.maximum(later_claims)
    unmatched = torch.where(candidates.valid & (best < assigner.neg_iou_thr), BACKGROUND, IGNORED)
    return nearest.where(best >= assigner.pos_iou_thr, unmatched).where(claims == 0, claims - 1)


def _match_part(
    assigner: MaxIoUAssigner, candidates: PaddedBoxes, objects: PaddedBoxes, start: int, stop: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each candidate's best IoU with those objects, which of them has it, and 1 + the last to claim it."""
    iou = pairwise_iou(objects.boxes[:, start:stop], candidates.boxes)
    iou.masked_fill_(~(objects.valid[:, start:stop, None] & candidates.valid[:, None]), -1)
    best, nearest = iou.max(dim=1)
    if not assigner.match_low_quality:
        return best, nearest, torch.zeros_like(nearest)
    tops = iou.amax(dim=2, keepdim=True)  # an object claims its best candidates
    numbers = torch.arange(start + 1, start + 1 + iou.shape[1], device=iou.device)[:, None]
    claims = iou.eq_(tops).mul_(numbers * (tops >= max(assigner.min_pos_iou, 0))).amax(dim=1).long()
    return best, nearest, claims


def sample(sampler: RandomSampler, matches: Tensor) -> tuple[Tensor, Tensor]:
    """A random choice of candidates, [batch, sampler.num], and their matches.

    Positives come first, then background. Places that neither could fill are IGNORED.
    """
    keys = random_keys(matches)
    count = min(sampler.num, matches.shape[1])
    most_positives = min(int(sampler.num * sampler.pos_fraction), count)
    drawn, positives = keys.where(matches >= 0, -1).topk(most_positives)
    priority = keys.where(matches == BACKGROUND, -1).scatter_reduce_(
        1, positives, (drawn >= 0) * 3.0 - 1, "amax"
    )
    priority, chosen = priority.topk(count)
    return chosen, matches.gather(1, chosen).where(priority >= 0, IGNORED)


def random_keys(matches: Tensor) -> Tensor:
    """Candidates are drawn in order of falling key."""
    return torch.rand(matches.shape, device=matches.device)


def have_masks(truths: Sequence[InstanceData]) -> np.ndarray:
    """For each object of a batch, on the host: whether its mask is a label, and not its box's outline."""
    return np.concatenate([truth.get("has_mask", np.ones(len(truth), bool)) for truth in truths])
