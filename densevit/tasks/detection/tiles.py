"""How large the objects are, and how a detector takes an image in tiles."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from densevit.configure.overrides import split_datasets
from densevit.data.coco_file import labels_of, unpack_objects
from densevit.evaluation.rle import encode_masks
from densevit.tasks.base import Extents, Size, Split, spread
from densevit.tasks.detection.detections import Detections, detect_in_windows

_IMAGES = 500


def object_sizes(split: Split) -> Extents:
    """An object's size is the side of a square with its box's area."""
    samples, labels = spread(split.survey.samples, _IMAGES), labels_of(split.dataset.classes)
    things = [
        (index, found["label"], (found["bbox"][2] * found["bbox"][3]) ** 0.5)
        for index, sample in enumerate(samples)
        for found in unpack_objects(sample["packed"], labels)
        if min(found["bbox"][2:]) >= 1 and not found["iscrowd"]
    ]
    return Extents(np.array([(sample["height"], sample["width"]) for sample in samples]), things)


def set_tiles(config: Config, window: Size) -> None:
    for steps in (
        *(each["pipeline"] for each in split_datasets(config, "val", "test")),
        config.test_pipeline,
    ):
        steps[-1]["meta_keys"] = tuple(dict.fromkeys((*steps[-1]["meta_keys"], "tiles")))
        steps.insert(-1, dict(type="densevit.TiledView", size=max(window), overlap=max(window) // 4))


def is_tiled(sample: Any) -> bool:
    return "tiles" in sample and max(sample.img_shape[:2]) > sample.tiles[0]


def has_tiles(batch: Any) -> bool:
    return isinstance(samples := batch.get("data_samples"), list) and any(map(is_tiled, samples))


def detect_in_tiles(
    detect: Callable[[Tensor, list[Any]], list[Detections]], inputs: Tensor, sample: Any
) -> Detections:
    """`detect` takes a preprocessed batch and its samples. `inputs` is a batch of one."""
    (size, overlap), (height, width) = sample.tiles, sample.img_shape[:2]

    def detect_part(pixels: Any) -> Detections:
        own = tuple(pixels.shape[:2])
        shape = tuple(max(1, round(side * min(1, size / max(own)))) for side in own)
        part = pixels.permute(2, 0, 1)[None]
        part = part if shape == own else F.interpolate(part, shape, mode="area")
        part = F.pad(part, (0, size - shape[1], 0, size - shape[0]))
        meta = dict(ori_shape=own, img_shape=shape, scale_factor=(shape[1] / own[1], shape[0] / own[0]))
        padded = dict(batch_input_shape=(size, size), pad_shape=(size, size))
        return detect(part, [type(sample)(metainfo=meta | padded)])[0]

    pixels: Any = inputs[0, :, :height, :width].permute(1, 2, 0)
    return _resized(
        detect_in_windows(detect_part, pixels, size, overlap), (height, width), sample.ori_shape[:2]
    )


def as_instances(found: Detections) -> InstanceData:
    """What mmdet's `predict` gives, but with masks encoded: at a large image's size they would not fit."""
    fields = dict(bboxes=found.boxes, scores=found.scores, labels=found.labels)
    instances = InstanceData(**{name: torch.from_numpy(values) for name, values in fields.items()})
    if found.masks is not None:
        instances.masks = [
            encode_masks(torch.from_numpy(mask.crop)[None], (mask.top, mask.left), mask.shape)[0]
            for mask in found.masks
        ]
    return instances


def _resized(found: Detections, before: Size, after: Size) -> Detections:
    growth = np.tile(np.divide(after, before)[::-1], 2)
    masks = []
    for mask in found.masks or ():
        ends = (mask.left, mask.top, mask.left + mask.width, mask.top + mask.height)
        left, top, right, bottom = np.rint(growth * ends).astype(int).tolist()
        masks.append(replace(mask, shape=after, left=left, top=top, width=right - left, height=bottom - top))
    return replace(found, boxes=(found.boxes * growth).astype(np.float32), masks=found.masks and masks)
