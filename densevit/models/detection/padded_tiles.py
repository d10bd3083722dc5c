"""A tile that is padded to its full size, which an exported graph cannot tell from a larger image."""

from operator import sub
from typing import Any

import torch
from mmengine.structures import InstanceData


def seen_size(sample: Any, preprocessor: Any) -> tuple[int, ...]:
    """The image's own size, unless it is padded further than the model would pad it."""
    own, step = tuple(sample.img_shape[:2]), getattr(preprocessor, "pad_size_divisor", 1)
    padded = tuple(sample.get("pad_shape", own)[:2])
    return padded if max(map(sub, padded, own)) >= step else own


def within(found: InstanceData, height: int, width: int) -> InstanceData:
    """Leaves out the objects whose centres lie in the padding, and clips the others."""
    ends = found.bboxes.new_tensor([width, height] * 2)
    found = found[(found.bboxes[:, :2] + found.bboxes[:, 2:] < 2 * ends[:2]).all(1)]
    found.bboxes = torch.minimum(found.bboxes, ends)
    return found
