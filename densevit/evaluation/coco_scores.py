"""COCO's precision and recall, computed by hotcoco."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np

SIZES = ("_s", "_m", "_l")


@dataclass
class ScoredImage:
    """An image's ground truth and detections."""

    id: int | str
    size: tuple[int, int]  # height, width
    objects: list[dict[str, Any]]  # label, bbox, area, iscrowd and segmentation of each
    boxes: np.ndarray  # [N, 4]: x, y, width, height
    labels: np.ndarray
    scores: dict[str, np.ndarray]  # for "bbox" and for "segm"
    masks: list[dict[str, Any]]  # run-length encoded
    path: str | None = None


@dataclass
class CocoScores:
    """Entries are -1 where a class has no objects of a size. Sizes are all, small, medium and large."""

    precision: np.ndarray  # [IoU threshold, recall level, class, size], at the largest cap
    recall: np.ndarray  # [IoU threshold, class, size, cap]
    caps: list[int]

    def average_precisions(self, label: int | slice = slice(None)) -> dict[str, float]:
        precision = self.precision[:, :, label]
        parts = dict(mAP=precision[..., 0], mAP_50=precision[0, ..., 0], mAP_75=precision[5, ..., 0])
        parts |= {f"mAP{size}": precision[..., index] for index, size in enumerate(SIZES, 1)}
        return {name: _mean(part) for name, part in parts.items()}

    def average_recalls(self) -> dict[str, float]:
        parts = {f"AR@{cap}": self.recall[..., 0, index] for index, cap in enumerate(self.caps)}
        parts |= {f"AR{size}@{self.caps[-1]}": self.recall[..., i, -1] for i, size in enumerate(SIZES, 1)}
        return {name: _mean(part) for name, part in parts.items()}


def score(images: Sequence[ScoredImage], num_classes: int, kind: str, max_detections: int) -> CocoScores:
    """Scores boxes ("bbox") or masks ("segm"). Of equal scores, those of earlier images rank first."""
    numbers = np.arange(1, len(images) + 1)
    objects = [found for image in images for found in image.objects]

    def column(key: str) -> list:
        return [found[key] for found in objects]

    truth = hotcoco.COCO.from_arrays(
        [dict(id=n, height=image.size[0], width=image.size[1]) for n, image in enumerate(images, 1)],
        [dict(id=label + 1, name=str(label)) for label in range(num_classes)],
        image_ids=numbers.repeat([len(image.objects) for image in images]),
        category_ids=np.array(column("label"), int) + 1,
        boxes=np.array(column("bbox"), float).reshape(-1, 4),
        area=np.array(column("area"), float),
        iscrowd=np.array(column("iscrowd"), bool),
        segmentation=column("segmentation") if kind == "segm" else None,
    )
    rows = np.column_stack(
        [
            numbers.repeat([len(image.labels) for image in images]),
            np.concatenate([image.boxes for image in images]),
            np.concatenate([image.scores[kind] for image in images]),
            np.concatenate([image.labels for image in images]) + 1,
        ]
    )
    masks: list | None = [mask for image in images for mask in image.masks] if kind == "segm" else None
    detections = truth.load_res(rows, segmentation=masks)
    if masks:  # a mask is small, medium or large by its own area, not by its box's
        detections.update_anns(ids=np.arange(1, len(masks) + 1), area=hotcoco.mask.area(masks))

    evaluation = hotcoco.COCOeval(truth, detections, kind)
    caps = [cap for cap in (1, 10) if cap < max_detections] + [max_detections]
    evaluation.params.max_dets = caps
    evaluation.evaluate()
    evaluation.accumulate()
    tables: Any = evaluation.eval
    return CocoScores(tables["precision"][..., -1], tables["recall"], caps)


def _mean(values: np.ndarray) -> float:
    known = values[values > -1]
    return float(known.mean()) if known.size else -1.0
