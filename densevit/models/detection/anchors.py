"""The anchors of a feature pyramid, in the order of its table of pixels."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from mmdet.models.task_modules import AnchorGenerator
from torch import Tensor

from densevit.ops.upload import upload


class Anchors:
    """What mmdet's generator gives for each level, for all levels at once and always in float32."""

    def __init__(self, generator: AnchorGenerator, maps: Sequence[Tensor]) -> None:
        device = maps[0].device
        areas = [level.shape[2] * level.shape[3] for level in maps]
        *starts, pixels = accumulate(areas, initial=0)
        layout = [
            (start, level.shape[3], level.shape[2], *stride)
            for start, level, stride in zip(starts, maps, generator.strides, strict=True)
        ]
        levels = torch.repeat_interleave(upload(areas, device), output_size=pixels)
        facts = upload(layout, device).index_select(0, levels)
        start, self.extents, strides = facts[:, 0], facts[:, 1:3], facts[:, 3:]
        place = torch.arange(pixels, device=device) - start
        self.cells = torch.stack([place % self.extents[:, 0], place // self.extents[:, 0]], dim=1)
        self.origins = self.cells * strides
        bases = upload(torch.stack(generator.base_anchors), device).index_select(0, levels)
        self.per_pixel = bases.shape[1]
        self.starts = [start * self.per_pixel for start in starts]
        self.boxes = (bases + self.origins.repeat(1, 2)[:, None]).flatten(0, 1)

    def valid_flags(self, shapes: Sequence[Sequence[int]]) -> Tensor:
        """[batch, anchors]: which belong to a pixel inside each image of (height, width)."""
        limits = upload([[shape[1::-1]] for shape in shapes], self.boxes.device)
        return (self.origins < limits).all(dim=2).repeat_interleave(self.per_pixel, dim=1)

    def neighbours(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The 3x3 pixels around each of `pixels`, [..., 9], and which of them lie on the map."""
        steps = upload([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)], pixels.device)
        cells, extents = self.cells[pixels, None] + steps, self.extents[pixels, None]
        inside = ((cells >= 0) & (cells < extents)).all(dim=-1)
        return pixels[..., None] + (steps[:, 1] * extents[..., 0] + steps[:, 0]) * inside, inside
