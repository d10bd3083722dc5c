"""A sheet of samples with their labels, after the pipeline's resizing and augmentation."""

from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from PIL import Image, ImageOps

from densevit.data.captions import caption
from densevit.data.image_kind import as_picture
from densevit.models.build import scope_of
from densevit.tasks import task_of
from densevit.tasks.base import Split, Task
from densevit.tasks.drawing import Overlay
from densevit.tasks.results import Naming

_COLUMNS, _ROWS, _SIDE, _GAP = 4, 3, 480, 8


def draw_samples(config: Config, split: Split) -> Image.Image:
    dataset, count = split.dataset, _COLUMNS * _ROWS
    naming = Naming((*map(caption, dataset.classes),), (*map(tuple, dataset.metainfo["palette"]),))
    with scope_of(config):
        dataset.full_init()
        chosen = np.unique(np.linspace(0, len(dataset) - 1, count).round().astype(int))
        tiles = [_draw(task_of(config), dataset[index], naming) for index in chosen.tolist()]
    width, height = (max(sides) + _GAP for sides in zip(*(tile.size for tile in tiles), strict=True))
    columns = min(_COLUMNS, len(tiles))
    sheet = Image.new("RGB", (columns * width + _GAP, -(-len(tiles) // columns) * height + _GAP), "white")
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width + _GAP, index // columns * height + _GAP))
    return sheet


def _draw(task: Task, packed: dict[str, Any], naming: Naming) -> Image.Image:
    pixels = packed["inputs"].permute(1, 2, 0).clamp(0, 255).byte().numpy()
    is_rgb = not task.dense and pixels.shape[2] == 3
    image = Image.fromarray(pixels if is_rgb else as_picture(pixels)[..., ::-1])
    small = ImageOps.contain(image, (_SIDE, _SIDE))
    overlay = Overlay(np.array(small))
    overlay.write(Path(packed["data_samples"].img_path).name, 0, small.height, (255, 255, 255))
    task.draw_labels(overlay, packed["data_samples"], small.width / image.width, naming)
    return overlay.finish()
