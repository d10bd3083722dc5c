"""From mmdet's data samples to the tensors that DETR's mathematics takes."""

from collections.abc import Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.models.detr.boxes import from_corners
from densevit.models.detr.matcher import Targets


def sizes_on(device: torch.device, sizes: Sequence[Sequence[float]]) -> Tensor:
    """(batch, 2) heights and widths. Building them on the device directly would wait for it."""
    return torch.tensor([size[:2] for size in sizes], dtype=torch.float32).to(device, non_blocking=True)


def targets_of(instances: Sequence[InstanceData], sizes: Sequence[Sequence[int]]) -> Targets:
    """Targets from each image's labels, corners in pixels, and (height, width)."""
    targets = Targets.of([truth.labels for truth in instances], [truth.bboxes for truth in instances])
    extents = sizes_on(targets.boxes.device, [size[1::-1] for size in sizes]).repeat(1, 2)
    return targets._replace(boxes=from_corners(targets.boxes / extents[targets.images]))
