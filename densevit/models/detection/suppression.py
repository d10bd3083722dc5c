"""What both stages need around non-maximum suppression."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.models.detection.sampling import gather_boxes
from densevit.ops.upload import upload

MAX_CANDIDATES = 4096  # in one set; the time of suppression grows with their square


def is_greedy_nms(cfg: Mapping[str, Any]) -> bool:
    """Whether the settings ask for plain greedy suppression, up to a number of boxes."""
    nms = cfg.get("nms") or {}
    return set(nms) == {"type", "iou_threshold"} and nms["type"] == "nms" and cfg.get("max_per_img", -1) > 0


def image_limits(metas: Sequence[Mapping[str, Any]], device: torch.device) -> Tensor:
    """[batch, 1, 4]: the largest value of each coordinate."""
    return upload([[meta["img_shape"][1::-1] * 2] for meta in metas], device)


def top_kept(boxes: Tensor, scores: Tensor, labels: Tensor, kept: Tensor, most: int) -> list[InstanceData]:
    """Each image's `most` best boxes among those `kept`. Inputs are [batch, N, ...]."""
    scores, best = (part[:, :most] for part in scores.where(kept, -1).sort(descending=True, stable=True))
    boxes, labels = gather_boxes(boxes, best), labels.gather(1, best)
    return [
        InstanceData(bboxes=boxes[index, :count], scores=scores[index, :count], labels=labels[index, :count])
        for index, count in enumerate(kept.sum(1).tolist())
    ]
