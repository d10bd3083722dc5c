"""Image classification, on mmengine alone."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor

from densevit.configure.overrides import dicts_in
from densevit.evaluation.review import Example
from densevit.tasks.base import Recipe, Size, Task
from densevit.tasks.classification.class_data import use_class_folders
from densevit.tasks.drawing import Overlay
from densevit.tasks.results import Naming, Scored

TOP_CLASSES = 5


@dataclass(eq=False)
class TopClasses(Scored):
    """The likeliest classes, best first, with their probabilities."""

    def summary(self) -> list[dict[str, Any]]:
        top = zip(self.labels.tolist(), self.names, self.scores.tolist(), strict=True)
        return [dict(label=label, name=name, score=round(score, 6)) for label, name, score in top]

    def _paint(self, overlay: Overlay) -> None:
        for label, score in zip(self.labels[:1], self.scores, strict=False):
            overlay.write(f"{self.classes[label]} {score:.0%}", 0, 0, self.palette[label])


class ClassificationTask(Task):
    name = "classification"
    recipe = Recipe(50_000, 30, (16, 32, 64), adamw=(1e-3, 0.05))  # AdamW as in DeiT, for a batch of 1,024
    metric = "top1"
    scores: ClassVar = {"top1": "top-1"}
    dense = False
    find_data = staticmethod(use_class_folders)

    def varying_sizes(self, training: bool) -> bool:
        return False

    def usual_size(self, config: Config) -> Size:
        size = next((part["size"] for part in dicts_in(config.get("test_dataloader")) if "size" in part), 224)
        return (size, size) if isinstance(size, int) else tuple(size)

    def random_labels(self, random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
        return BaseDataElement(gt_label=int(random.integers(classes)))

    def draw_labels(self, overlay: Overlay, sample: Any, zoom: float, naming: Naming) -> None:
        overlay.write(naming.classes[sample.gt_label], 0, 0, naming.palette[sample.gt_label])

    def compare(self, picture: Image.Image, example: Example, naming: Naming) -> dict[str, Image.Image]:
        true, found = (
            f"{naming.classes[n]} ({score:.0%})" for n, score in (example.truth, example.predicted)
        )
        return {f"Truth: {true}. Prediction: {found}.": picture}

    def predict(
        self, model: Any, inputs: Tensor, samples: list[Any], naming: Naming, probabilities: bool = False
    ) -> list[TopClasses]:
        scores = (
            torch.stack([each.pred_score for each in model(inputs, samples, mode="predict")]).float().cpu()
        )
        best = scores.topk(min(TOP_CLASSES, scores.shape[1]))
        pairs = zip(best.indices.numpy(), best.values.numpy(), strict=True)
        return [TopClasses(naming.classes, naming.palette, *pair) for pair in pairs]


TASK = ClassificationTask()
