"""A tile that is padded to its full size, which an exported graph cannot tell from a larger image."""

from operator import sub
from typing import Any

import torch
from mmdet.models.detectors import MaskRCNN, RetinaNet
from mmengine.structures import InstanceData
from torch import Tensor


def predictions(model: Any, inputs: Tensor, samples: list[Any]) -> list[InstanceData | None]:
    """A kind of model that exports treats such a tile alike as a checkpoint and as a graph.

    One that `masks_padding` gets the tile without it. Any other gets the whole tile as its image.
    """
    sample, step = samples[0], getattr(model.data_preprocessor, "pad_size_divisor", 1)
    own = sample.img_shape[:2]
    exports = hasattr(model, "exported") or hasattr(model, "graph") or isinstance(model, MaskRCNN | RetinaNet)
    if exports and len(samples) == 1 and max(map(sub, inputs.shape[2:], own)) >= step:
        if not getattr(model, "masks_padding", False):
            sample.set_metainfo(dict(img_shape=tuple(inputs.shape[2:])))
            return [_within(model(inputs, samples, mode="predict")[0].pred_instances, *sample.ori_shape[:2])]
        height, width = (side + -side % step for side in own)
        inputs = inputs[:, :, :height, :width]
    return [each.get("pred_instances") for each in model(inputs, samples, mode="predict")]


def _within(found: InstanceData, height: int, width: int) -> InstanceData:
    """Leaves out the objects whose centres lie in the padding, and clips the others."""
    ends = found.bboxes.new_tensor([width, height] * 2)
    found = found[(found.bboxes[:, :2] + found.bboxes[:, 2:] < 2 * ends[:2]).all(1)]
    found.bboxes = torch.minimum(found.bboxes, ends)
    if "masks" in found:
        found.masks = found.masks[:, :height, :width]
    return found
