"""The scores of a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from densevit.errors import UserError
from densevit.registry import METRICS


@METRICS.register_module()
class Accuracy(BaseMetric):
    """`top1` and `top5` in percent, and `nll`, the mean negative log-likelihood."""

    default_prefix = "accuracy"

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        scores = torch.stack([sample["pred_score"] for sample in data_samples]).cpu()
        labels = torch.tensor([sample["gt_label"] for sample in data_samples])[:, None]
        if labels.max() >= scores.shape[1]:
            raise UserError(
                f"The data has the label {labels.max()}, but the model has {scores.shape[1]} classes."
            )
        # Stable, so that ties fall as they do for the predicted label. A NaN is never right.
        right = scores.gather(1, labels)
        hits = (scores.argsort(dim=1, descending=True, stable=True)[:, :5] == labels) & right.isfinite()
        nll = -right[:, 0].clamp(min=torch.finfo(right.dtype).tiny).log()
        self.results += zip(hits[:, 0].tolist(), hits.any(1).tolist(), nll.tolist(), strict=True)

    def compute_metrics(self, results: list[tuple[bool, bool, float]]) -> dict[str, float]:
        top1, top5, nll = np.mean(results, axis=0).tolist()
        return dict(top1=100 * top1, top5=100 * top5, nll=nll)
