"""From mmdet's data samples to the tensors that DETR's mathematics takes."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.models.detr.matcher import Targets
from densevit.ops.upload import upload


def targets_of(instances: Sequence[InstanceData], sizes: Sequence[Sequence[int]]) -> Targets:
    """Targets from each image's labels, corners in pixels, and (height, width)."""
    targets = Targets.of([truth.labels for truth in instances], [truth.bboxes for truth in instances])
    extents = np.array([[2 * width, 2 * height, width, height] for height, width, *_ in sizes], np.float32)
    low, high = targets.boxes.chunk(2, dim=1)
    boxes = torch.cat([low + high, high - low], dim=1)
    return targets._replace(boxes=boxes / upload(extents.repeat(targets.per_image, axis=0), boxes.device))


def unpadded_sizes(
    samples: Sequence[DetDataSample], padded: Sequence[int], device: torch.device
) -> Tensor | None:
    """Each image's (height, width). None if nothing is padded, because attention without a mask is faster."""
    sizes = [tuple(sample.img_shape[:2]) for sample in samples]
    return None if all(size == tuple(padded) for size in sizes) else upload(sizes, device)
