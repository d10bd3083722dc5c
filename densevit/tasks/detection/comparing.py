"""Draws an image's objects beside its detections, coloured by whether they are right."""

from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as rle

from densevit.data.drawn import as_runs
from densevit.evaluation.confusion import RIGHT, WRONG
from densevit.evaluation.review import Example
from densevit.tasks.drawing import Colour, Overlay
from densevit.tasks.results import Naming

CROWD = (150, 150, 150)


def compare_objects(picture: Image.Image, example: Example, naming: Naming) -> dict[str, Image.Image]:
    """Only mistakes are named. They come first, and so lie on top."""
    matching, (right, wrong, missed) = example.truth, example.predicted
    image = matching.image
    zoom = np.tile(np.divide(picture.size, image.size[::-1]), 2)
    truth, found = Overlay(np.array(picture)), Overlay(np.array(picture))

    def paint(
        overlay: Overlay, box: np.ndarray, mask: Any, colour: Colour, name: str, tail: str = ""
    ) -> None:
        if mask and image.masks:
            overlay.tint(overlay.resized(rle.decode(rle.merge(as_runs(mask, *image.size)))), 0, 0, colour)
        overlay.frame(np.append(box[:2], box[:2] + box[2:].clip(0)) * zoom, name, colour, tail)

    for index in np.argsort(~missed, kind="stable"):
        colour = WRONG if missed[index] else CROWD if matching.crowds[index] else RIGHT
        name = naming.classes[matching.labels[index]] if colour != RIGHT else ""
        mask, tail = image.objects[index].get("segmentation"), " (crowd)" * (colour == CROWD)
        paint(truth, matching.boxes[index], mask, colour, name, tail)
    for index in np.lexsort((-matching.scores, ~wrong, ~(right | wrong)))[: np.count_nonzero(right | wrong)]:
        colour, name = (WRONG, naming.classes[image.labels[index]]) if wrong[index] else (RIGHT, "")
        mask, tail = image.masks and image.masks[index], f" {matching.scores[index]:.0%}"
        paint(found, image.boxes[index], mask, colour, name, tail)
    return {
        "Truth: found in blue, missed in red": truth.finish(),
        "Prediction: right in blue, wrong in red": found.finish(),
    }
