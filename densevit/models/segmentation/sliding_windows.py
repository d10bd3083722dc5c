"""From the coarse logits of sliding windows to label maps. A whole image is a single window.

mmseg enlarges each window's logits, averages the overlaps, removes the padding, undoes a flip and resizes
to the original image. Each step is linear and acts on one axis, so together they are one matrix per axis,
applied to a mosaic of the windows' coarse logits.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from densevit.errors import UserError
from densevit.ops.resampling import resize_matrix, resize_rows
from densevit.ops.resized_argmax import resized_argmax

ROWS_AT_ONCE = 1024  # so that a large label map is not held twice


class Windows:
    """Windows of size `crop`, `stride` apart, that cover an input of `size`; all are (height, width)."""

    def __init__(
        self, size: Sequence[int], crop: Sequence[int], stride: Sequence[int], align_corners: bool
    ) -> None:
        if not all(0 < step <= side for step, side in zip(stride, crop, strict=True)):
            raise UserError(f"The stride {stride} must be positive and no larger than the window {crop}.")
        self.size, self.align_corners = size, align_corners
        self.crop = [min(pair) for pair in zip(size, crop, strict=True)]
        self.tops, self.lefts = (
            [*range(0, length - side, step), length - side]
            for length, side, step in zip(size, self.crop, stride, strict=True)
        )

    def matrices(self, strip: Tensor, meta: dict) -> tuple[Tensor, Tensor]:
        """The matrices from the mosaic, of which `strip` [..., h, w] is one row, to the original image."""
        left, right, top, bottom = meta.get("img_padding_size", meta.get("padding_size", (0, 0, 0, 0)))
        flip = meta.get("flip") and meta["flip_direction"]
        dtype = torch.promote_types(strip.dtype, torch.float32)
        down = self._to_input(0, self.tops, strip.shape[-2], dtype)[top : self.size[0] - bottom]
        across = self._to_input(1, self.lefts, strip.shape[-1] // len(self.lefts), dtype)[
            left : self.size[1] - right
        ]
        down = down.flip(0) if flip in ("vertical", "diagonal") else down
        across = across.flip(0) if flip in ("horizontal", "diagonal") else across
        height, width = meta["ori_shape"][:2]
        return resize_rows(down, height, self.align_corners), resize_rows(across, width, self.align_corners)

    def _to_input(self, axis: int, starts: list[int], coarse: int, dtype: torch.dtype) -> Tensor:
        side = self.crop[axis]
        enlarge = resize_matrix(coarse, side, self.align_corners, dtype)
        matrix = enlarge.new_zeros(self.size[axis], len(starts), coarse)
        for index, start in enumerate(starts):
            matrix[start : start + side, index] = enlarge
        return (matrix / matrix.sum((1, 2), keepdim=True)).flatten(1)


def label_maps(strips: Iterable[Tensor], windows: Windows, metas: Sequence[dict]) -> list[Tensor]:
    """Each image's labels [H, W], from the mosaic's rows [B, K, h, w], of which few are held at a time."""
    canvases: list[_Canvas] = []
    for strip in strips:
        canvases = canvases or [_Canvas(*windows.matrices(strip, meta), strip) for meta in metas]
        for canvas, logits in zip(canvases, strip, strict=True):
            canvas.add(logits)
    return [canvas.labels for canvas in canvases]


class _Canvas:
    """A label map whose rows are filled as soon as the mosaic rows that they read have arrived."""

    def __init__(self, down: Tensor, across: Tensor, like: Tensor) -> None:
        self.down, self.across = down, across
        self.labels = like.new_empty(len(down), len(across), dtype=torch.int64)
        reads = down.numpy() != 0
        self.first, self.end = reads.argmax(1), reads.shape[1] - reads[:, ::-1].argmax(1)  # for each row
        self.held: list[Tensor] = []
        self.arrived = 0

    def add(self, strip: Tensor) -> None:
        before, self.arrived = self.arrived, self.arrived + strip.shape[1]
        mosaic = torch.cat([*self.held, strip], dim=1) if self.held else strip
        start = self.arrived - mosaic.shape[1]
        ready = ((before < self.end) & (self.end <= self.arrived)).nonzero()[0]
        for first in ready[::ROWS_AT_ONCE]:
            rows = slice(first, min(first + ROWS_AT_ONCE, ready[-1] + 1))
            self.labels[rows] = resized_argmax(mosaic, self.down[rows, start : self.arrived], self.across)
        still_needed = self.first[self.end > self.arrived].min(initial=self.arrived)
        self.held = [mosaic[:, still_needed - start :]]
