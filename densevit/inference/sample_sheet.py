"""A sheet of samples with their labels, after the pipeline's resizing and augmentation."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
from mmengine import Config
from mmengine.registry import DefaultScope
from PIL import Image, ImageOps

from densevit.configure.checks import Split
from densevit.data.captions import caption
from densevit.inference.drawing import Overlay

_COLUMNS, _ROWS, _SIDE, _GAP = 4, 3, 480, 8
_IGNORED = (0, 0, 0)


def draw_samples(config: Config, split: Split) -> Image.Image:
    dataset, count = split.dataset, _COLUMNS * _ROWS
    with DefaultScope.overwrite_default_scope(config.get("default_scope")):
        dataset.full_init()
        chosen = np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int))
        tiles = [
            _draw(dataset[index], dataset.classes, dataset.metainfo["palette"]) for index in chosen.tolist()
        ]
    width, height = (max(sides) + _GAP for sides in zip(*(tile.size for tile in tiles), strict=True))
    columns = min(_COLUMNS, len(tiles))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(tiles) // columns) * height + _GAP), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + _GAP, index // columns * height + _GAP))
    return sheet


def _draw(packed: dict[str, Any], classes: tuple[str, ...], palette: list[Any]) -> Image.Image:
    sample = packed["data_samples"]
    pixels = packed["inputs"] if "gt_label" in sample else packed["inputs"].flip(0)  # the hosts' are BGR
    image = Image.fromarray(pixels.permute(1, 2, 0).clamp(0, 255).byte().numpy())
    small = ImageOps.contain(image, (_SIDE, _SIDE))
    overlay = Overlay(np.array(small))
    overlay.write(Path(sample.img_path).name, 0, small.height, (255, 255, 255))
    names, colours = [*map(caption, classes), "(ignored)"], [*map(tuple, palette), _IGNORED]

    def shrink(labels: np.ndarray) -> np.ndarray:
        return cv2.resize(labels, small.size, interpolation=cv2.INTER_NEAREST_EXACT)

    if "gt_label" in sample:
        overlay.write(names[sample.gt_label], 0, 0, colours[sample.gt_label])
    if "gt_sem_seg" in sample and "data" in sample.gt_sem_seg:
        labels = shrink(sample.gt_sem_seg.data[0].clamp(max=len(classes)).numpy().astype(np.uint16))
        overlay.tint_classes(labels, colours)
        overlay.name_classes(labels, names, colours)
    for field, suffix in (("ignored_instances", " (crowd)"), ("gt_instances", "")):
        objects = sample.get(field, {})
        for index, label in enumerate(objects.labels.tolist() if "labels" in objects else ()):
            if "masks" in objects:
                overlay.tint(
                    shrink(objects.masks[index].to_ndarray()[0].astype(np.uint8)), 0, 0, colours[label]
                )
            corners = np.asarray(objects.bboxes[index].numpy()).reshape(4)
            overlay.frame(corners * small.width / image.width, names[label] + suffix, colours[label])
    return overlay.finish()
