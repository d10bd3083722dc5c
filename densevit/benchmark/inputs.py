"""Seeded random batches, as a data loader would collate them."""

from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement, InstanceData, PixelData
from torch.nn import functional as F

from densevit.configure.loading import task_of
from densevit.configure.overrides import dicts_in

Size = tuple[int, int]

OBJECTS = 7  # COCO's mean per image


def usual_size(config: Config) -> Size:
    """The training crop, or the size at which the task's papers count operations."""
    task = task_of(config)
    if task == "segmentation":
        height, width = config.model.get("data_preprocessor", {}).get("size") or (512, 512)
        return height, width
    if task == "detection":
        return 800, 1216
    crops = (part["size"] for part in dicts_in(config.get("test_dataloader")) if "size" in part)
    size = next(crops, 224)
    return (size, size) if isinstance(size, int) else tuple(size)


def random_batch(config: Config, images: int, size: Size, labelled: bool) -> dict[str, Any]:
    """The same for any two configs of one task and class count."""
    random = np.random.default_rng(0)
    pixels = random.integers(256, size=(images, 3, *size), dtype=np.uint8)
    classes = next((part["num_classes"] for part in dicts_in(config.model) if "num_classes" in part), 1)
    make = {"segmentation": _regions, "detection": random_objects, "classification": _label}[task_of(config)]
    samples = [make(random, size, classes) for _ in range(images)]
    for index, sample in enumerate(samples):
        sample.set_metainfo(
            dict(
                img_id=index, img_path=f"{index}.jpg", ori_shape=size, img_shape=size, scale_factor=(1.0, 1.0)
            )
        )
        if not labelled:
            for name in sample.keys():  # noqa: SIM118 (a sample is not iterable)
                delattr(sample, name)
    return dict(inputs=list(torch.from_numpy(pixels)), data_samples=samples)


def random_boxes(random: np.random.Generator, count: int, size: Size) -> np.ndarray:
    """x1, y1, x2, y2, with sides from 3% to 60% of the image's."""
    extent = np.array(size[::-1])
    sides = np.exp(random.uniform(np.log(0.03), np.log(0.6), (count, 1))) * random.uniform(
        0.7, 1.4, (count, 2)
    )
    corner = random.uniform(0, 1 - sides)
    return np.hstack([corner * extent, (corner + sides) * extent]).astype(np.float32)


def random_objects(random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
    from mmdet.structures import DetDataSample
    from mmdet.structures.bbox import HorizontalBoxes
    from mmdet.structures.mask import BitmapMasks

    boxes = random_boxes(random, OBJECTS, size)
    y, x = np.ogrid[: size[0], : size[1]]
    ellipses = [
        ((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1
        for x1, y1, x2, y2 in boxes
    ]
    objects = InstanceData(
        bboxes=HorizontalBoxes(boxes),
        labels=torch.from_numpy(random.integers(classes, size=OBJECTS)),
        masks=BitmapMasks(np.array(ellipses, dtype=np.uint8), *size),
    )
    return DetDataSample(gt_instances=objects, ignored_instances=objects[:0])


def _regions(random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
    from mmseg.structures import SegDataSample

    grid = torch.from_numpy(random.integers(classes, size=(1, 1, 8, 8))).float()
    grid[..., 0, :4] = 255
    return SegDataSample(gt_sem_seg=PixelData(data=F.interpolate(grid, size)[0].long()))


def _label(random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
    return BaseDataElement(gt_label=int(random.integers(classes)))
