"""The row for COCO's box and mask evaluation, on generated objects and detections."""

import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from pycocotools import mask as mask_codec

from densevit.benchmark.measurement import Figures, timed
from densevit.benchmark.speed.row import Trial, within_tolerance
from densevit.tasks.detection import OBJECTS, random_boxes

SIZE = (480, 640)
CLASSES = [f"class {number}" for number in range(80)]
DETECTIONS = 100
SCENES = 250  # further images repeat these shapes, which take long to encode, under other labels and scores


def coco_scoring(trial: Trial) -> Figures:
    """From detections with encoded masks to the scores, reading the annotation file included."""
    from mmdet.evaluation import CocoMetric as StockMetric

    from densevit.evaluation.coco import CocoMetric

    count = 10 if trial.setting.small else 5000
    scores = {}
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        file = Path(folder, "instances.json")
        samples = _generate(count, file)

        def evaluate(kind: Any) -> None:
            metric = kind(ann_file=str(file), metric=["bbox", "segm"])
            metric.dataset_meta = dict(classes=CLASSES)
            for sample in samples:
                metric.process({}, [sample])
            scores[kind] = metric.evaluate(count)

        sides = {"ours": timed(lambda: evaluate(CocoMetric)), "peer": timed(lambda: evaluate(StockMetric))}
    # mmdet rounds to three places.
    error = max(abs(round(scores[CocoMetric][key], 3) - value) for key, value in scores[StockMetric].items())
    return dict(work=f"{count} images x {DETECTIONS} detections", error=within_tolerance(error), sides=sides)


def _generate(count: int, file: Path) -> list[dict[str, Any]]:
    """Writes the ground truth. Each object has three detections near it, and the rest fall anywhere."""
    random = np.random.default_rng(0)
    scenes = []
    for _ in range(min(count, SCENES)):
        truth = random_boxes(random, OBJECTS, SIZE)
        near = np.tile(truth, (3, 1))
        near += np.tile(near[:, 2:] - near[:, :2], 2) * random.normal(0, 0.05, near.shape)
        boxes = np.vstack([near, random_boxes(random, DETECTIONS - len(near), SIZE)])
        masks = mask_codec.frPyObjects([_oval(box) for box in boxes], *SIZE)
        scenes.append((truth, boxes, [dict(mask, counts=mask["counts"].decode()) for mask in masks]))
    annotations: list[dict[str, Any]] = []
    samples = []
    for image in range(count):
        truth, boxes, masks = scenes[image % SCENES]
        labels = random.integers(len(CLASSES), size=OBJECTS)
        for box, label in zip(truth, labels.tolist(), strict=True):
            x, y, width, height = np.concatenate([box[:2], box[2:] - box[:2]]).tolist()
            shape = dict(
                bbox=[x, y, width, height], area=width * height * np.pi / 4, segmentation=[_oval(box)]
            )
            annotations.append(
                dict(shape, id=len(annotations) + 1, image_id=image, category_id=label, iscrowd=0)
            )
        guesses = np.concatenate(
            [np.tile(labels, 3), random.integers(len(CLASSES), size=DETECTIONS - 3 * OBJECTS)]
        )
        confidence = random.random(DETECTIONS) * np.where(np.arange(DETECTIONS) < 3 * OBJECTS, 1, 0.5)
        found = dict(bboxes=boxes, scores=confidence.astype(np.float32), labels=guesses)
        instances = {name: torch.from_numpy(values) for name, values in found.items()} | dict(masks=masks)
        samples.append(dict(img_id=image, ori_shape=SIZE, pred_instances=instances))
    images = [
        dict(id=image, file_name=f"{image}.jpg", height=SIZE[0], width=SIZE[1]) for image in range(count)
    ]
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES)]
    file.write_text(json.dumps(dict(info={}, images=images, annotations=annotations, categories=categories)))
    return samples


def _oval(box: np.ndarray) -> list[float]:
    turn = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    points = (box[:2] + box[2:]) / 2 + (box[2:] - box[:2]) / 2 * np.column_stack([np.cos(turn), np.sin(turn)])
    return points.round(2).ravel().tolist()
