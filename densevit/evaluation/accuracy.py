"""The scores of a classifier."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from densevit.errors import UserError
from densevit.registry import METRICS


@METRICS.register_module()
class Accuracy(BaseMetric):
    """`top1` and `top5` in percent, and `nll`, the mean negative log-likelihood.

    `confusion_matrix` is the path of a picture to draw. The counts go beside it as CSV.
    """

    default_prefix = "accuracy"

    def __init__(self, confusion_matrix: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.confusion_matrix = confusion_matrix

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        scores = torch.stack([sample["pred_score"] for sample in data_samples]).cpu()
        labels = torch.tensor([sample["gt_label"] for sample in data_samples])[:, None]
        if labels.max() >= scores.shape[1]:
            raise UserError(
                f"The data has the label {labels.max()}, but the model has {scores.shape[1]} classes."
            )
        # Stable, so that ties fall as they do for the predicted label. A NaN is never right.
        right, best = scores.gather(1, labels), scores.argsort(dim=1, descending=True, stable=True)[:, :5]
        hits = (best == labels) & right.isfinite()
        nll = -right[:, 0].clamp(min=torch.finfo(right.dtype).tiny).log()
        columns = labels[:, 0], best[:, 0], hits[:, 0], hits.any(1), nll
        self.results += zip(*(column.tolist() for column in columns), strict=True)

    def compute_metrics(self, results: list[tuple[int, int, bool, bool, float]]) -> dict[str, float]:
        true, predicted, *scores = zip(*results, strict=True)
        if self.confusion_matrix:
            from densevit.evaluation.confusion import write_confusion

            classes = self.dataset_meta["classes"]
            matrix = np.zeros((len(classes), len(classes)), np.int64)
            np.add.at(matrix, (true, predicted), 1)
            write_confusion(matrix, classes, Path(self.confusion_matrix))
        top1, top5, nll = np.mean(scores, axis=1).tolist()
        return dict(top1=100 * top1, top5=100 * top5, nll=nll)
