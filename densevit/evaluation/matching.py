"""Says which detections are right, and what the others were mistaken for."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle

from densevit.data.coco_file import region_of
from densevit.evaluation.coco_scores import ScoredImage
from densevit.evaluation.thresholds import Curve

MATCH_IOU = 0.5
NOTHING, CROWD = -1, -2


class Matching:
    """COCO's rule for boxes at an IoU of 0.5, which gives the same pairs at every score threshold.

    `matches` has each detection's object, or NOTHING, or CROWD if it lies on one of its class.
    """

    def __init__(self, image: ScoredImage) -> None:
        self.image, self.scores = image, image.scores["bbox"]
        self.labels = np.array([found["label"] for found in image.objects], int)
        self.crowds = np.array([found["iscrowd"] for found in image.objects], bool)
        self.boxes = np.array([found["bbox"] for found in image.objects], float).reshape(-1, 4)
        overlaps = self._overlaps() * (image.labels[:, None] == self.labels)
        self.matches = self._pair(overlaps * ~self.crowds)
        self.matches[(self.matches < 0) & (overlaps[:, self.crowds] >= MATCH_IOU).any(1)] = CROWD

    def verdicts(self, threshold: float) -> "Verdicts":
        kept = self.scores >= threshold
        right, missed = kept & (self.matches >= 0), ~self.crowds
        missed[self.matches[right]] = False
        return Verdicts(right, kept & (self.matches == NOTHING), missed)

    def confusions(self, threshold: float, none: int) -> np.ndarray:
        """[2, N]: a true and a predicted label for each pair, lone object and lone detection."""
        right, wrong, missed = self.verdicts(threshold)
        matches = np.where(right, self.matches, self._pair(self._overlaps() * wrong[:, None] * missed))
        missed[matches[matches >= 0]] = False
        true = [np.append(self.labels, none)[matches[right | wrong]], self.labels[missed]]
        predicted = [self.image.labels[right | wrong], np.full(missed.sum(), none)]
        return np.stack([np.concatenate(true), np.concatenate(predicted)])

    def for_masks(self) -> ScoredImage:
        """The image, in which an object without a mask is neither a hit nor a miss.

        It takes the mask of the detection that found its box, and an area that no size range holds. COCO
        gives such an object one detection at most, and only one that matches no other object.
        """
        finders = {match: row for row, match in enumerate(self.matches.tolist())}
        objects = []
        for index, found in enumerate(self.image.objects):
            if found["segmentation"] or found["iscrowd"]:
                objects.append(found if found["segmentation"] else dict(found, segmentation=region_of(found)))
            elif index in finders:
                objects.append(dict(found, segmentation=self.image.masks[finders[index]], area=-1))
        return replace(self.image, objects=objects)

    def _overlaps(self) -> np.ndarray:
        overlaps = rle.iou(self.image.boxes, self.boxes, self.crowds.tolist())
        return np.reshape(overlaps, (len(self.scores), len(self.boxes)))

    def _pair(self, overlaps: np.ndarray) -> np.ndarray:
        """From the best down, a detection takes the free object that it overlaps most."""
        matches, taken = np.full(len(overlaps), NOTHING), set()
        rows, columns = np.nonzero(overlaps >= MATCH_IOU)
        order = np.lexsort((-columns, -overlaps[rows, columns], rows, -self.scores[rows]))
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if column not in taken and matches[row] == NOTHING:
                matches[row] = column
                taken.add(column)
        return matches


class Verdicts(NamedTuple):
    """A bool for each detection, for each again, and for each object."""

    right: np.ndarray
    wrong: np.ndarray
    missed: np.ndarray


def curve_of(matchings: Sequence[Matching]) -> Curve:
    scores = np.concatenate([each.scores for each in matchings])
    matches = np.concatenate([each.matches for each in matchings])
    objects = sum(len(each.crowds) - int(np.count_nonzero(each.crowds)) for each in matchings)
    return Curve.of(scores[matches != CROWD], matches[matches != CROWD] >= 0, objects)
