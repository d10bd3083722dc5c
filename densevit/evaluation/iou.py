"""mmseg's IoU metric, with exact counts and a confusion matrix."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmseg.evaluation import IoUMetric as HostIoUMetric

from densevit.console import say, table
from densevit.data.masks import find_runs
from densevit.errors import UserError
from densevit.evaluation.confusion import Confusion
from densevit.evaluation.review import PICTURE_SIDE, Example, Review, Reviewer
from densevit.evaluation.thresholds import shares
from densevit.registry import METRICS


@METRICS.register_module()
class IoUMetric(Reviewer, HostIoUMetric):
    """Counts in int64, where float32 loses pixels, and refuses labels outside the classes."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if self.format_only and not self.output_dir:
            raise UserError("format_only=True needs an output_dir to write the masks to.")
        self.written: dict[str, str] = {}  # each image's path, by its stem

    def process(self, data_batch: Any, data_samples: Any) -> None:
        if self.output_dir and len(self.dataset_meta["classes"]) > 255:
            raise UserError(
                "output_dir writes 8-bit files, too few for these classes. Use `densevit predict`."
            )
        for sample in data_samples:
            self._check(sample)
            # The host casts the true labels to this type.
            predicted = dict(data=sample["pred_sem_seg"]["data"].int())
            try:
                super().process(data_batch, [dict(sample, pred_sem_seg=predicted)])
            except UserError as error:
                raise UserError(f"{sample.get('seg_map_path') or sample.get('img_path')}: {error}") from None
            if self.worst and not self.format_only:
                true, found, counts = self.results[-1]
                wrong = counts[true != found].sum() / max(counts.sum(), 1)
                self.worst.offer(wrong, self._example, sample, wrong)

    def _check(self, sample: dict[str, Any]) -> None:
        path = str(sample.get("img_path"))
        if not self.format_only and "gt_sem_seg" not in sample:
            raise UserError(
                f"{path} comes without a mask. Give the data set its masks, or write the predictions with "
                "test_evaluator.format_only=True and an output_dir."
            )
        if self.output_dir and (other := self.written.setdefault(Path(path).stem, path)) != path:
            raise UserError(f"{other} and {path} would share one file in output_dir. Use `densevit predict`.")

    def _example(self, sample: dict[str, Any], wrong: float) -> Example:
        """Small label maps, in which ignored pixels have the label after the last."""
        maps = [sample[name]["data"][0].int().cpu().numpy() for name in ("gt_sem_seg", "pred_sem_seg")]
        zoom = min(PICTURE_SIDE / max(maps[0].shape), 1)
        size = [max(round(side * zoom), 1) for side in maps[0].shape[::-1]]
        truth, found = (cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT) for labels in maps)
        truth[truth == self.ignore_index] = len(self.dataset_meta["classes"])
        return Example(sample.get("img_path"), f"{wrong:.1%} of its labelled pixels are wrong.", truth, found)

    @staticmethod
    def intersect_and_union(
        pred_label: torch.Tensor, label: torch.Tensor, num_classes: int, ignore_index: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """One image's cells of the confusion matrix: true labels, predicted labels and pixel counts."""
        if pred_label.shape != label.shape:
            raise UserError(f"the mask is {tuple(label.shape)} and the prediction {tuple(pred_label.shape)}.")
        pairs = torch.stack([label.int(), pred_label.int()], dim=-1).cpu().numpy()
        distinct, which, lengths = find_runs(pairs.view(np.int64))
        true, predicted = distinct.view(np.int32).reshape(-1, 2).T
        counts = np.bincount(which, lengths).astype(np.int64)
        kept = true != ignore_index
        for kind, labels in (("label", true[kept]), ("prediction", predicted[kept])):
            if len(outside := labels[(labels < 0) | (labels >= num_classes)]):
                raise UserError(f"the {kind} {outside[0]} is outside the {num_classes} classes.")
        return true[kept], predicted[kept], counts[kept]

    def compute_metrics(self, results: list) -> dict[str, float]:
        if self.format_only:
            return super().compute_metrics(results)
        classes = self.dataset_meta["classes"]
        matrix = np.zeros((len(classes), len(classes)), np.int64)
        for true, predicted, counts in results:
            matrix[true, predicted] += counts
        rows, columns = matrix.nonzero()
        confusion = Confusion.of(rows, columns, matrix[rows, columns], classes, "pixels")
        hits, true, predicted = confusion.totals().astype(float)
        self.keep_review(Review(confusion, dict(IoU=shares(hits, predicted + true - hits))))
        areas = map(torch.from_numpy, (hits, predicted + true - hits, predicted, true))
        scores = self.total_area_to_metrics(*areas, self.metrics, self.nan_to_num, self.beta)
        overall = dict(aAcc=scores.pop("aAcc")) | {f"m{name}": np.nanmean(x) for name, x in scores.items()}
        cells = [[f"{100 * x:.2f}" for x in column] for column in scores.values()]
        say(table([("class", *scores), *zip(map(str, classes), *cells, strict=True)], numeric=True))
        return {name: float(np.round(100 * score, 2)) for name, score in overall.items()}
