"""The scores of a classifier."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmengine.evaluator import BaseMetric

from densevit.errors import UserError
from densevit.evaluation.confusion import Confusion
from densevit.evaluation.review import Example, Review, Reviewer
from densevit.evaluation.thresholds import Curve, shares
from densevit.registry import METRICS


@METRICS.register_module()
class Accuracy(Reviewer, BaseMetric):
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
        right, best = scores.gather(1, labels), scores.argsort(dim=1, descending=True, stable=True)[:, :5]
        hits = (best == labels) & right.isfinite()
        nll = -right[:, 0].clamp(min=torch.finfo(right.dtype).tiny).log()
        sure = scores.gather(1, best[:, :1])[:, 0].nan_to_num()
        columns = labels[:, 0], best[:, 0], sure, hits[:, 0], hits.any(1), nll
        self.results += zip(*(column.tolist() for column in columns), strict=True)
        if self.worst:  # a mistake is the worse the surer the model is of it
            for index in (~hits[:, 0]).nonzero()[:, 0].tolist():
                self.worst.offer(
                    float(sure[index]), _example, data_samples[index], data_batch["inputs"][index]
                )

    def compute_metrics(self, results: list[tuple[int, int, float, bool, bool, float]]) -> dict[str, float]:
        true, predicted, sure, *scores = zip(*results, strict=True)
        if self.worst or self.confusion_matrix:
            names = [*self.dataset_meta.get("classes", ())]
            names += map(str, range(len(names), max(true + predicted) + 1))
            confusion = Confusion.of(true, predicted, 1, names, "images")
            hits, there, chosen = confusion.totals()
            curve = Curve.of(np.array(sure), np.array(scores[0]), len(true))
            self.keep_review(Review(confusion, dict(F1=shares(2 * hits, there + chosen)), curve))
        top1, top5, nll = np.mean(scores, axis=1).tolist()
        return dict(top1=100 * top1, top5=100 * top5, nll=nll)


def _example(sample: dict[str, Any], view: torch.Tensor) -> Example:
    """With the pixels that the model saw, since CIFAR's have no file."""
    scores, label = sample["pred_score"], int(sample["gt_label"])
    pixels = view.permute(1, 2, 0).clamp(0, 255).byte().cpu().numpy()
    pixels = pixels[..., ::-1] if pixels.shape[2] == 3 else pixels
    truth, found = ((each, float(scores[each])) for each in (label, int(scores.argmax())))
    return Example(sample.get("img_path"), "", truth, found, pixels.copy())
