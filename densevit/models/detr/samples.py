"""From mmdet's data samples to the tensors that DETR's mathematics takes."""

from collections.abc import Sequence

from mmengine.structures import InstanceData

from densevit.models.detr.boxes import xyxy_to_cxcywh
from densevit.models.detr.matcher import Targets
from densevit.ops.upload import upload


def targets_of(instances: Sequence[InstanceData], sizes: Sequence[Sequence[int]]) -> Targets:
    """Targets from each image's labels, corners in pixels, and (height, width)."""
    targets = Targets.of([truth.labels for truth in instances], [truth.bboxes for truth in instances])
    extents = upload([[width, height] * 2 for height, width, *_ in sizes], targets.boxes.device)
    return targets._replace(boxes=xyxy_to_cxcywh(targets.boxes / extents[targets.images]))
