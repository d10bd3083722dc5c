"""Learning from a frozen teacher, as in DeiT (arXiv 2012.12877)."""

from collections.abc import Mapping
from typing import Any

import torch
from mmengine.model import revert_sync_batchnorm
from torch import Tensor
from torch.nn import functional as F

from densevit.checkpoints.filling import load_model
from densevit.errors import UserError, unknown_name
from densevit.models.classification.preprocessor import ClassPreprocessor
from densevit.registry import MODELS

KINDS = ("hard", "soft")


class Distillation:
    """Not a module, so the teacher stays out of checkpoints, the optimiser and the weight average.

    The teacher is built for the first loss: testing and prediction need neither it nor its weights.

    Args:
        teacher: The config of a `densevit.Classifier` or `densevit.TimmClassifier`.
        weights: The teacher's.
        kind: "hard" learns the teacher's choice, and "soft" its probabilities at `temperature`.
        alpha: The teacher's share of the loss. At 1 the labels have none.
        per_class: Divides the soft term by the number of classes as well as the batch, as DeiT's code does.
    """

    def __init__(
        self,
        teacher: Mapping[str, Any],
        weights: str,
        kind: str = "hard",
        alpha: float = 0.5,
        temperature: float = 1.0,
        per_class: bool = False,
    ) -> None:
        if kind not in KINDS:
            raise unknown_name("kind of distillation", kind, KINDS)
        if not (0 <= alpha <= 1 and temperature > 0):
            raise UserError(
                f"Distillation needs 0 <= alpha <= 1 and temperature > 0, not {alpha} and {temperature}."
            )
        self.config, self.weights = teacher, weights
        self.kind, self.alpha, self.temperature, self.per_class = kind, alpha, temperature, per_class
        self.teacher: Any = None

    def loss(self, student: Tensor, teacher: Tensor) -> Tensor:
        """The teacher's term for two sets of logits, before `alpha`."""
        if self.kind == "hard":
            return F.cross_entropy(student, teacher.argmax(1))
        student, teacher = ((logits / self.temperature).log_softmax(1) for logits in (student, teacher))
        divisor = student.numel() if self.per_class else len(student)
        return F.kl_div(student, teacher, reduction="sum", log_target=True) * self.temperature**2 / divisor

    @torch.no_grad()
    def teach(self, images: Tensor, student: ClassPreprocessor) -> Tensor:
        """The teacher's logits for a batch that was normalised for the student."""
        if self.teacher is None:
            with torch.random.fork_rng(devices=[]):  # a resumed run builds it at another step
                teacher = MODELS.build({"num_classes": student.num_classes, **self.config})
            load_model(teacher, self.weights)
            self.teacher = revert_sync_batchnorm(teacher).to(images.device).eval()
        own = self.teacher.data_preprocessor
        if own.num_classes != student.num_classes:
            raise UserError(
                f"The teacher has {own.num_classes} classes and the student {student.num_classes}. "
                "Use a teacher that was trained on the same classes."
            )
        return self.teacher(
            torch.addcmul((student.mean - own.mean) / own.std, images, student.std / own.std)
        ).float()
