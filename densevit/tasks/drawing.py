"""Paints predictions over an image, with their names."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from densevit.data.captions import caption

Colour = tuple[int, ...]

OPACITY = 0.55
SMALLEST_SIDE = 384  # smaller pictures are enlarged, to make room for the names
SMALLEST_NAMED_SHARE = 0.003
_ROWS_AT_ONCE = 128  # keeps the temporary arrays small
_AVOIDED_TAGS = 100  # a name steps aside for this many before it, so that crowds take linear time
_SURVEY_SIDE = 160  # the size of the map on which names are placed


class Overlay:
    """A picture to paint on, in the image's coordinates. It takes over the RGB array that it is given."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.frames: list[tuple[np.ndarray, Colour]] = []
        self.tags: list[tuple[str, float, float, Colour, bool]] = []

    def resized(self, labels: np.ndarray) -> np.ndarray:
        """A map of labels at the picture's size."""
        return cv2.resize(labels, self.pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def tint_classes(self, labels: np.ndarray, palette: Sequence[Colour]) -> None:
        colours = np.array(palette, np.uint8)
        for top in range(0, len(labels), _ROWS_AT_ONCE):
            rows = slice(top, top + _ROWS_AT_ONCE)
            self.pixels[rows] = _blend(self.pixels[rows], colours.take(labels[rows], axis=0))

    def tint(self, inside: np.ndarray, left: int, top: int, colour: Colour) -> None:
        if inside.size:
            region = self.pixels[top : top + inside.shape[0], left : left + inside.shape[1]]
            table = _blend(np.indices((1, 256, 3), np.uint8)[1], np.full((1, 256, 3), colour, np.uint8))
            cv2.copyTo(cv2.LUT(region, table), np.ascontiguousarray(inside).view(np.uint8), region)

    def frame(self, box: np.ndarray, text: str, colour: Colour) -> None:
        self.frames.append((box, colour))
        self.write(text, box[0], box[1], colour)

    def write(self, text: str, x: float, y: float, colour: Colour, centred: bool = False) -> None:
        self.tags.append((text, x, y, colour, centred))

    def name_classes(self, labels: np.ndarray, names: Sequence[str], palette: Sequence[Colour]) -> None:
        """Writes each class's name at the point deepest inside it."""
        step = -(-max(labels.shape) // _SURVEY_SIDE)
        survey = labels[::step, ::step]
        present, counts = np.unique(survey, return_counts=True)
        for count, label in sorted(zip(counts, present, strict=True)):
            if count >= SMALLEST_NAMED_SHARE * survey.size:
                depth = cv2.distanceTransform(np.pad(survey == label, 1).view(np.uint8), cv2.DIST_L2, 3)
                y, x = np.unravel_index(depth.argmax(), depth.shape)
                self.write(names[label], (x - 0.5) * step, (y - 0.5) * step, palette[label], centred=True)

    def finish(self) -> Image.Image:
        picture = Image.fromarray(self.pixels)
        zoom = -(-SMALLEST_SIDE // max(picture.size))
        if zoom > 1:
            picture = picture.resize((picture.width * zoom, picture.height * zoom), Image.Resampling.BICUBIC)
        size = max(13, round((picture.width * picture.height) ** 0.5 / 60))
        pen = ImageDraw.Draw(picture)
        for box, colour in self.frames:
            pen.rectangle((box * zoom).tolist(), outline=colour, width=round(size / 7))
        placed: list[tuple[np.ndarray, str, Colour]] = []
        font, margin = _font(size), size // 4
        for text, x, y, colour, centred in self.tags:
            text = caption(text, width=48)
            width, height = font.getlength(text) + 2 * margin, size + 2 * margin
            left, top = (-width / 2, -height / 2) if centred else (0, -height)
            taken = np.reshape([box for box, _, _ in placed[-_AVOIDED_TAGS:]], (-1, 4))
            box = _free_place((x * zoom + left, y * zoom + top), (width, height), picture.size, taken)
            placed.append((box, text, colour))
        for box, text, colour in reversed(placed):  # the first is the most important, and ends on top
            pen.rectangle(box.tolist(), fill=colour)
            ink = "black" if np.dot(colour, (0.299, 0.587, 0.114)) > 130 else "white"
            pen.text((box[0] + margin, (box[1] + box[3]) / 2), text, fill=ink, font=font, anchor="lm")
        return picture


def _blend(under: np.ndarray, over: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(under, 1 - OPACITY, over, OPACITY, 0)


def _free_place(
    corner: tuple[float, float], extent: tuple[float, float], size: tuple[int, int], taken: np.ndarray
) -> np.ndarray:
    """A box inside the picture, moved by a line from `corner` if that avoids those `taken`."""
    shifted = np.add(corner, np.outer([0, 1, -1], [0, extent[1] + 1]))
    starts = np.maximum(np.minimum(shifted, np.subtract(size, extent)), 0)
    boxes = np.hstack([starts, starts + extent])
    overlaps = ((boxes[:, None, :2] < taken[:, 2:]) & (boxes[:, None, 2:] > taken[:, :2])).min(axis=2)
    return boxes[overlaps.sum(axis=1).argmin()]


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
