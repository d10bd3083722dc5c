"""The loss and the predictions of any classifier."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmengine.model import BaseModel
from mmengine.structures import BaseDataElement
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import unknown_name
from densevit.models.classification.distillation import Distillation
from densevit.registry import MODELS


class BaseClassifier(BaseModel):
    """Mode "tensor" gives the logits. "predict" gives samples with `pred_score` and `pred_label`.

    Args:
        distillation: The arguments of `Distillation`.
        data_preprocessor: The config of a `densevit.ClassPreprocessor`.
    """

    class_argument = "num_classes"

    def __init__(
        self,
        num_classes: int,
        label_smoothing: float = 0.0,
        distillation: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
    ) -> None:
        options = {"type": "densevit.ClassPreprocessor", **(data_preprocessor or {})}
        super().__init__(MODELS.build(dict(options, num_classes=num_classes)))
        self.num_classes, self.label_smoothing = num_classes, label_smoothing
        self.distillation = Distillation(**distillation) if distillation else None

    @abstractmethod
    def head_logits(self, images: Tensor) -> list[Tensor]:
        """The logits of the class head, and then of the distillation head if there is one."""

    def forward(
        self,
        inputs: Tensor,
        data_samples: Sequence[BaseDataElement] | None = None,
        mode: str = "tensor",
        targets: Tensor | None = None,
    ) -> Any:
        if mode == "loss":
            return self.loss(
                inputs, self.data_preprocessor.targets(data_samples) if targets is None else targets
            )
        if mode == "predict":
            return self.predict(inputs, data_samples)
        if mode != "tensor":
            raise unknown_name("mode", mode, ("tensor", "loss", "predict"))
        return self.logits(inputs)

    def logits(self, images: Tensor) -> Tensor:
        return torch.stack(self.head_logits(images)).mean(0)

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        logits = self.logits(images)
        return dict(scores=logits.softmax(1), logits=logits)

    def loss(self, images: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """`targets` are B x classes probabilities."""

        def label_loss(logits: Tensor) -> Tensor:
            return F.cross_entropy(logits, targets.to(logits.dtype), label_smoothing=self.label_smoothing)

        precision = torch.promote_types(images.dtype, torch.float32)
        if self.distillation is None:
            return dict(loss_label=label_loss(self.logits(images).to(precision)))
        teacher, alpha = self.distillation.teach(images, self.data_preprocessor), self.distillation.alpha
        heads = [logits.to(precision) for logits in self.head_logits(images)]
        return dict(
            loss_label=(1 - alpha) * label_loss(heads[0]),
            loss_teacher=alpha * self.distillation.loss(heads[-1], teacher),
        )

    def predict(self, images: Tensor, samples: Sequence[BaseDataElement] | None) -> list[BaseDataElement]:
        scores = self.logits(images).float().softmax(1).cpu()
        samples = list(samples or (BaseDataElement() for _ in scores))
        for sample, score, label in zip(samples, scores, scores.argmax(1).tolist(), strict=True):
            sample.set_data(dict(pred_score=score, pred_label=label))
        return samples
