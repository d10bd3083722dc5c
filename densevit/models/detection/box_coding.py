"""mmdet's DeltaXYWHBBoxCoder for batches of any shape, with no wait for the device."""

import math
from typing import Any

import torch
from mmdet.models.task_modules import DeltaXYWHBBoxCoder
from torch import Tensor

LARGEST_LOG_RATIO = math.log(1000 / 16)


def is_delta_coder(coder: Any, clips: bool = True) -> bool:
    """Whether `encode` and `decode` stand for this coder, the latter with limits if it `clips`."""
    if type(coder) is not DeltaXYWHBBoxCoder or coder.use_box_type or coder.add_ctr_clamp:
        return False
    x, y, width, height = coder.stds
    return coder.clip_border == clips and not any(coder.means) and x == y and width == height


def encode(coder: DeltaXYWHBBoxCoder, priors: Tensor, boxes: Tensor) -> Tensor:
    """The deltas that take [..., 4] priors to boxes."""
    (prior_centres, prior_sizes), (centres, sizes) = _centres_and_sizes(priors), _centres_and_sizes(boxes)
    shifts, ratios = (centres - prior_centres) / prior_sizes, (sizes / prior_sizes).log()
    return torch.cat([shifts / coder.stds[0], ratios / coder.stds[2]], dim=-1)


def decode(coder: DeltaXYWHBBoxCoder, priors: Tensor, deltas: Tensor, limits: Tensor | None) -> Tensor:
    """The boxes that deltas describe, clipped to any `limits` (width, height, width, height)."""
    centres, sizes = _centres_and_sizes(priors)
    centres = centres + sizes * (deltas[..., :2] * coder.stds[0])
    halves = sizes * (deltas[..., 2:] * coder.stds[2]).clamp(-LARGEST_LOG_RATIO, LARGEST_LOG_RATIO).exp() / 2
    boxes = torch.cat([centres - halves, centres + halves], dim=-1)
    return boxes if limits is None else clip(boxes, limits)


def clip(boxes: Tensor, limits: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), limits)


def _centres_and_sizes(boxes: Tensor) -> tuple[Tensor, Tensor]:
    near, far = boxes.split(2, dim=-1)
    return (near + far) / 2, far - near
