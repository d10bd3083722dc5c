"""YOLO's text files: a line for each object, in shares of the image's sides."""

from pathlib import Path

import numpy as np

from densevit.data.formats.common import Labelled, Object, Size, box, outlined
from densevit.data.sources.source import Source
from densevit.data.text import read_lines

_FARTHEST = 1.5  # tools let objects overrun their image a little


def read_yolo(path: str, size: Size, source: Source) -> Labelled:
    objects = []
    for number, line in enumerate(read_lines(Path(path)), 1):
        try:
            objects += [_object(line.split(), size, source)] if line and line[0] != "#" else []
        except (ValueError, OverflowError) as error:
            raise ValueError(f"line {number}: {error}") from error
    return Labelled(objects, size)


def _object(words: list[str], size: Size, source: Source) -> Object:
    label, *numbers = map(float, words)
    if label % 1 or label < 0 or (source.names and label >= len(source.names)):
        raise ValueError(f"{words[0]} is not the number of one of the {len(source.names)} named classes")
    name = source.names[int(label)] if source.names else f"class {int(label)}"
    if source.keypoints or len(numbers) == 5:  # a prediction has its confidence last
        numbers = numbers[:4]
    if len(numbers) < 4 or len(numbers) % 2:
        raise ValueError("it is neither a class with x, y, width and height, nor a class with a polygon")
    if (farthest := max(map(abs, numbers))) > _FARTHEST:
        raise ValueError(f"{farthest:g} is not a share of the image's side, from 0 to 1")
    if len(numbers) > 4:
        return outlined(name, [np.reshape(numbers, (-1, 2)) * size])
    x, y, width, height = numbers
    across, down = size
    return box(
        name,
        (x - width / 2) * across,
        (y - height / 2) * down,
        (x + width / 2) * across,
        (y + height / 2) * down,
    )
