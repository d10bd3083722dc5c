"""COCO's box and mask scores, under mmdet's result keys."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from densevit.console import say, table
from densevit.data.coco_file import CocoFile, CocoImage, read_coco
from densevit.errors import UserError, unknown_name
from densevit.evaluation.coco_scores import ScoredImage, score
from densevit.evaluation.confusion import Confusion
from densevit.evaluation.matching import Matching, curve_of
from densevit.evaluation.review import Example, Review, Reviewer, Worst
from densevit.evaluation.rle import encode_masks
from densevit.registry import METRICS

KINDS = {"bbox": "Box", "segm": "Mask"}


@METRICS.register_module()
class CocoMetric(Reviewer, BaseMetric):
    """pycocotools' twelve figures, unrounded, over the images that were predicted. Logs each class's AP.

    It also gives `score_threshold`, the score from which detections have the highest F1 at an IoU of 0.5.
    A review counts from the model's own instead, since that must not be chosen on test data.
    In mask AP, an object without a mask is neither a hit nor a miss, nor is the detection that finds its box.

    Args:
        ann_file: The ground truth. Without it, each sample brings its own, as `objects`.
        metric: "bbox", "segm" or a list of both.
        max_detections: How many detections of a class count in one image, for every figure.
        classwise: Also returns `<class>_precision`: each class's AP for the last metric.
        outfile_prefix: Writes the detections to `<outfile_prefix>.<metric>.json`.
        format_only: Writes them without scoring.
        confusion_matrix: The path of a picture to draw. The counts go beside it as CSV.
        backend_args: Stock configs pass None. Other storage than local files is refused.
    """

    default_prefix = "coco"

    def __init__(
        self,
        ann_file: str | None = None,
        metric: str | Sequence[str] = "bbox",
        max_detections: int = 100,
        classwise: bool = False,
        outfile_prefix: str | None = None,
        format_only: bool = False,
        confusion_matrix: str | None = None,
        backend_args: None = None,
        collect_device: str = "cpu",
        prefix: str | None = None,
    ) -> None:
        super().__init__(confusion_matrix, collect_device=collect_device, prefix=prefix)
        self.metrics = [metric] if isinstance(metric, str) else list(metric)
        for kind in self.metrics:
            if kind not in KINDS:
                raise unknown_name("COCO metric", kind, KINDS)
        if max_detections < 1:
            raise UserError(f"max_detections={max_detections} must be at least 1.")
        if format_only and not outfile_prefix:
            raise UserError("format_only=True needs an outfile_prefix to write the detections to.")
        if backend_args:
            raise UserError("densevit.CocoMetric reads local files only. Use mmdet's CocoMetric instead.")
        self.ann_file = ann_file
        self.max_detections = max_detections
        self.classwise = classwise
        self.outfile_prefix = outfile_prefix
        self.format_only = format_only

    def begin_review(self, threshold: float) -> Worst:
        self.threshold = threshold
        return super().begin_review(threshold)

    def process(self, data_batch: Any, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            predicted = sample["pred_instances"]
            size = int(sample["ori_shape"][0]), int(sample["ori_shape"][1])
            columns = [
                predicted["scores"],
                predicted.get("mask_scores", predicted["scores"]),
                predicted["labels"],
            ]
            rows = torch.column_stack([predicted["bboxes"].double(), *columns]).cpu().numpy()
            finite = np.isfinite(rows).all(1)  # the rest could be neither ranked nor matched
            rows = rows[finite]
            rows[:, 2:4] -= rows[:, :2]
            masks = list(compress(_encoded(predicted, size), finite)) if "segm" in self.metrics else []
            labels = rows[:, 6].astype(int)
            if (labels >= len(self.dataset_meta["classes"])).any():
                raise UserError(
                    f"The model predicts class number {labels.max()}, but the data has only "
                    f"{len(self.dataset_meta['classes'])} classes. Set the model's num_classes to match."
                )
            scores = dict(bbox=rows[:, 4], segm=rows[:, 5])
            objects, path = self._objects(sample), sample.get("img_path")
            image = ScoredImage(sample["img_id"], size, objects, rows[:, :4], labels, scores, masks, path)
            # Ids may repeat between concatenated data sets; paths tell their images apart.
            self.results.append(((image.id, path), image))

    def compute_metrics(self, results: list) -> dict[str, float]:
        # Samplers repeat images to give every process as many. pycocotools breaks ties by image id.
        images = sorted(dict(results).values(), key=lambda image: (isinstance(image.id, str), image.id))
        classes = self.dataset_meta["classes"]
        matchings = [] if self.format_only else [*map(Matching, images)]
        figures: dict[str, float] = {}
        columns: dict[str, np.ndarray] = {}
        for kind in self.metrics:
            if self.outfile_prefix:
                self._write(images, kind)
            if self.format_only:
                continue
            scored = [each.for_masks() for each in matchings] if kind == "segm" else images
            scores = score(scored, len(classes), kind, self.max_detections)
            overall = scores.average_precisions() | scores.average_recalls()
            figures |= {f"{kind}_{name}": value for name, value in overall.items()}
            rows = [scores.average_precisions(label) for label in range(len(classes))]
            by_class = [(name, row) for name, row in zip(classes, rows, strict=True) if row["mAP"] > -1]
            for key, title in dict(mAP="AP", mAP_50="AP50").items():
                columns[f"{KINDS[kind]} {title}"] = np.array(
                    [r[key] if r[key] > -1 else np.nan for r in rows]
                )
            say(_table(kind, [*by_class, ("all", scores.average_precisions())]))
            if self.classwise:
                figures |= {f"{name}_precision": row["mAP"] for name, row in by_class}
        return figures if self.format_only else figures | self._at_threshold(matchings, columns)

    def _at_threshold(
        self, matchings: Sequence[Matching], columns: dict[str, np.ndarray]
    ) -> dict[str, float]:
        classes, curve = self.dataset_meta["classes"], curve_of(matchings)
        best = curve.best()
        threshold = (best or 0) if self.threshold is None else self.threshold
        if self.worst or self.confusion_matrix:
            true, predicted = np.hstack([each.confusions(threshold, len(classes)) for each in matchings])
            confusion = Confusion.of(true, predicted, 1, classes, "objects", True)
            self.keep_review(Review(confusion, columns, curve))
        if self.worst:
            for each in matchings:
                verdicts = each.verdicts(threshold)
                right, wrong, missed = (int(marks.sum()) for marks in verdicts)
                note = f"{right:,} right, {wrong:,} wrong and {missed:,} missed."
                self.worst.offer(wrong + missed, Example, each.image.path, note, each, verdicts)
        return {} if best is None else dict(score_threshold=best)

    @cached_property
    def _file(self) -> tuple[CocoFile, dict[int | str, CocoImage]]:
        file = read_coco(str(self.ann_file))
        file.findings.raise_faults()
        return file, {image.id: image for image in file.images}

    def _objects(self, sample: Mapping[str, Any]) -> list[dict[str, Any]]:
        if self.format_only:
            return []
        if self.ann_file is None:
            if "objects" not in sample:
                raise UserError(
                    "densevit.CocoMetric has no ground truth. Give it an ann_file, or use "
                    "densevit.CocoDataset with 'objects' among the meta_keys of PackDetInputs."
                )
            return sample["objects"]
        file, images = self._file
        if sample["img_id"] not in images:
            raise UserError(f"{self.ann_file} has no image {sample['img_id']}. Give the data set's own file.")
        return file.objects(images[sample["img_id"]], self.dataset_meta["classes"])

    def _write(self, images: Sequence[ScoredImage], kind: str) -> None:
        if self.ann_file is None:
            ids = self.dataset_meta["category_ids"]
        else:
            ids = self._file[0].ids_of(self.dataset_meta["classes"])
        entries = []
        for image in images:
            key, shapes = ("segmentation", image.masks) if kind == "segm" else ("bbox", image.boxes.tolist())
            entries += [
                {"image_id": image.id, "category_id": ids[label], key: shape, "score": value}
                for label, shape, value in zip(image.labels, shapes, image.scores[kind].tolist(), strict=True)
                if ids[label] is not None
            ]
        path = Path(f"{self.outfile_prefix}.{kind}.json")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(entries))
        say(f"Wrote {len(entries)} detections to {path}")


def _encoded(predicted: Mapping[str, Any], size: tuple[int, int]) -> list[dict[str, Any]]:
    """The predicted masks, run-length encoded."""
    if "masks" not in predicted:
        if len(predicted["labels"]):
            raise UserError("The model predicts no masks. Set the evaluator's metric to 'bbox'.")
        return []
    masks = predicted["masks"]
    if isinstance(masks, torch.Tensor):
        masks = encode_masks(masks)
    else:  # already encoded
        masks = [
            dict(mask, counts=c.decode() if isinstance(c := mask["counts"], bytes) else c) for mask in masks
        ]
    if masks and tuple(masks[0]["size"]) != size:
        raise UserError(f"Masks of size {masks[0]['size']} were predicted for an image of size {list(size)}.")
    return masks


def _table(kind: str, rows: Sequence[tuple[str, dict[str, float]]]) -> str:
    cells = [[name, *(f"{value:.3f}" if value > -1 else "-" for value in row.values())] for name, row in rows]
    return f"{kind} AP by class:\n{table([['class', *rows[0][1]], *cells], numeric=True)}"
