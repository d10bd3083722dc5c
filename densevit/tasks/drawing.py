"""Paints predictions over an image, with their names."""

from collections import Counter
from collections.abc import Sequence
from colorsys import hls_to_rgb, rgb_to_hls
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from densevit.data.captions import caption, ink_on
from densevit.data.discovery.class_lists import is_background
from densevit.data.palette import GOLDEN

Colour = tuple[int, ...]

OPACITY = 0.55
SMALLEST_SIDE = 384  # smaller pictures are enlarged, to make room for the names
SMALLEST_NAMED_SHARE = 0.003
MOST_COVERED = 0.25  # the share of any object's box that a name which is already shown may hide
_ROWS_AT_ONCE = 128  # keeps the temporary arrays small
_MOST_TAGS = 200  # later ones are drawn only for a new name, so that crowds take linear time
_SURVEY_SIDE = 160  # the size of the map on which names are placed


class Tag(NamedTuple):
    name: str
    tail: str
    x: float
    y: float
    colour: Colour
    centred: bool = False
    drop: float = 0  # how far down its object reaches


class Overlay:
    """A picture to paint on, in the image's coordinates. It takes over the RGB array that it is given."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels = pixels
        self.frames: list[tuple[np.ndarray, Colour]] = []
        self.outlines: list[np.ndarray] = []
        self.tags: list[Tag] = []
        self.shades: Counter[Colour] = Counter()

    def resized(self, labels: np.ndarray) -> np.ndarray:
        """A map of labels at the picture's size."""
        return cv2.resize(labels, self.pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)

    def paint_classes(self, labels: np.ndarray, names: Sequence[str], palette: Sequence[Colour]) -> None:
        """Tints and names every class but the background."""
        colours = np.array(palette, np.uint8)
        painted = np.array([not is_background(name) for name in names], np.uint8)
        for top in range(0, len(labels), _ROWS_AT_ONCE):
            pixels, band = self.pixels[top : top + _ROWS_AT_ONCE], labels[top : top + _ROWS_AT_ONCE]
            cv2.copyTo(_blend(pixels, colours.take(band, axis=0)), painted.take(band), pixels)
        step = -(-max(labels.shape) // _SURVEY_SIDE)
        survey = labels[::step, ::step]
        present, counts = np.unique(survey, return_counts=True)
        for count, label in sorted(zip(counts, present, strict=True)):
            if painted[label] and count >= SMALLEST_NAMED_SHARE * survey.size:
                depth = cv2.distanceTransform(np.pad(survey == label, 1).view(np.uint8), cv2.DIST_L2, 3)
                y, x = np.unravel_index(depth.argmax(), depth.shape)  # the point deepest inside the class
                self.tags.append(
                    Tag(names[label], "", (x - 0.5) * step, (y - 0.5) * step, palette[label], True)
                )

    def shade(self, colour: Colour) -> Colour:
        """A class's colour for its first object, and for each later one a shade near that."""
        self.shades[colour] += 1
        if not (number := self.shades[colour] - 1):
            return colour
        hue = rgb_to_hls(*(part / 255 for part in colour))[0] + 0.3 * ((number * GOLDEN + 0.5) % 1 - 0.5)
        return tuple(round(255 * part) for part in hls_to_rgb(hue % 1, (0.5, 0.7, 0.35)[number % 3], 0.9))

    def tint(self, inside: np.ndarray, left: int, top: int, colour: Colour) -> None:
        """One object, which is also outlined."""
        if inside.size:
            inside = np.ascontiguousarray(inside).view(np.uint8)
            region = self.pixels[top : top + inside.shape[0], left : left + inside.shape[1]]
            table = _blend(np.indices((1, 256, 3), np.uint8)[1], np.full((1, 256, 3), colour, np.uint8))
            cv2.copyTo(cv2.LUT(region, table), inside, region)
            self.outlines += cv2.findContours(
                inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(left, top)
            )[0]

    def frame(self, box: np.ndarray, name: str, colour: Colour, tail: str = "") -> None:
        """A name that is already shown is written again only where it hides little. `tail` follows it."""
        self.frames.append((box, colour))
        if name:
            self.tags.append(Tag(name, tail, box[0], box[1], colour, drop=box[3] - box[1]))

    def write(self, text: str, x: float, y: float, colour: Colour) -> None:
        self.tags.append(Tag(text, "", x, y, colour))

    def finish(self) -> Image.Image:
        pixels, zoom = self.pixels, -(-SMALLEST_SIDE // max(self.pixels.shape[:2]))
        if zoom > 1:
            pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
        size = max(13, round((pixels.shape[0] * pixels.shape[1]) ** 0.5 / 60))
        outlines = [line * zoom + zoom // 2 for line in self.outlines]
        cv2.polylines(pixels, outlines, True, (255, 255, 255), max(size // 16, 1))
        picture = Image.fromarray(pixels)
        pen, font, margin = ImageDraw.Draw(picture), _font(size), size // 4
        for box, colour in reversed(self.frames):  # the first is the most important, and ends on top
            pen.rectangle((box * zoom).tolist(), outline=colour, width=round(size / (14 if outlines else 7)))
        for box, text, colour in reversed(self._placed(picture.size, zoom, size)):
            pen.rectangle(box.tolist(), fill=colour)
            pen.text((box[0] + margin, (box[1] + box[3]) / 2), text, ink_on(colour), font, "lm")
        return picture

    def _placed(self, picture: tuple[int, int], zoom: int, size: int) -> list[tuple[np.ndarray, str, Colour]]:
        """Each tag's box: inside the picture, and moved by a line or below its object if that hides less."""
        placed: list[tuple[np.ndarray, str, Colour]] = []
        objects, shown = zoom * np.reshape([box for box, _ in self.frames], (-1, 4)), set()
        hidden = np.zeros(len(objects))
        firsts = {tag.name: tag for tag in reversed(self.tags)}
        tags = sorted(self.tags, key=lambda tag: tag is not firsts[tag.name])
        for number, (name, tail, x, y, colour, centred, drop) in enumerate(tags):
            if name in shown and number >= _MOST_TAGS:
                continue
            text = caption(name, width=48) + tail
            extent = np.array([_font(size).getlength(text), size]) + 2 * (size // 4)
            corner = np.multiply((x, y), zoom) - extent * ((0.5, 0.5) if centred else (0, 1))
            line = extent[1] + 1
            shifted = corner + np.outer([0, line, line + drop * zoom, -line], [0, 1])
            starts = np.maximum(np.minimum(shifted, picture - extent), 0)
            boxes = np.hstack([starts, starts + extent])
            on_tags = _covered(boxes, np.reshape([box for box, _, _ in placed[-_MOST_TAGS:]], (-1, 4))).sum(1)
            on_objects = _covered(boxes, objects)
            too_much = ((on_objects > 0) & (hidden + on_objects > MOST_COVERED)).sum(1)
            best = np.lexsort((too_much, on_tags))[0]
            if name not in shown or not (on_tags[best] or too_much[best]):
                placed.append((boxes[best], text, colour))
                shown.add(name)
                hidden += on_objects[best]
        return placed


def _blend(under: np.ndarray, over: np.ndarray) -> np.ndarray:
    return cv2.addWeighted(under, 1 - OPACITY, over, OPACITY, 0)


def _covered(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The share of each of the `others` that each box covers."""
    sides = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    return sides.clip(0).prod(2) / (others[:, 2:] - others[:, :2]).prod(1).clip(1)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    # Pillow's own font has no accents.
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"), size)
