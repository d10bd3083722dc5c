"""Turns a batch of samples into a classifier's inputs and targets."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import v2

from densevit.errors import UserError
from densevit.models.backbones.base import Weights
from densevit.ops.upload import upload
from densevit.registry import MODELS


@MODELS.register_module()
class ClassPreprocessor(BaseDataPreprocessor):
    """Normalises RGB pixels, and in training applies the augmentations that follow that. 0 turns one off.

    Args:
        erasing: The chance that an image has a random box replaced by noise.
        mixup, cutmix: The alpha of each. With both, every batch gets one of them.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        num_classes: int,
        mean: Sequence[float] = Weights.mean,
        std: Sequence[float] = Weights.std,
        erasing: float = 0.0,
        mixup: float = 0.0,
        cutmix: float = 0.0,
    ) -> None:
        super().__init__(non_blocking=True)
        self.num_classes = num_classes
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1), persistent=False)
        if not 0 <= erasing <= 1 or min(mixup, cutmix) < 0:
            raise UserError("erasing is a chance from 0 to 1, and mixup and cutmix are 0 or more.")
        self.erasing, self.eraser = erasing, v2.RandomErasing()
        with torch.device("cpu"):  # where they draw their shares, whatever the model is built on
            kinds = ((v2.MixUp, mixup), (v2.CutMix, cutmix))
            mixers = [kind(alpha=float(alpha)) for kind, alpha in kinds if alpha]
        self.mix = v2.RandomChoice(mixers) if mixers else None

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        """Adds `targets`, B x classes, in training."""
        pixels, samples = data["inputs"], data.get("data_samples")
        pixels = self.cast_data(pixels if isinstance(pixels, Tensor) else torch.stack(list(pixels)))
        if training and self.mix:
            # torchvision mixes neighbours, which under repeated augmentation are views of one image.
            order = torch.randperm(len(pixels)).tolist()
            pixels, samples = pixels[upload(order, pixels.device)], [data["data_samples"][i] for i in order]
        images = (pixels - self.mean).div_(self.std)
        if not training:
            return dict(inputs=images, data_samples=samples)
        for index in (torch.rand(len(images)) < self.erasing).nonzero().flatten().tolist():
            box = self.eraser.make_params([images[index]])
            if box["v"] is not None:  # torchvision would make the noise on the host, and wait for its copy
                images[index, :, box["i"] : box["i"] + box["h"], box["j"] : box["j"] + box["w"]].normal_()
        targets = self.targets(samples)
        if self.mix:
            images, targets = self.mix(images, targets)
        return dict(inputs=images, data_samples=samples, targets=targets)

    def targets(self, samples: Any) -> Tensor:
        labels = [sample.gt_label for sample in samples]
        if max(labels) >= self.num_classes:
            raise UserError(
                f"The data has the label {max(labels)}, but the model has {self.num_classes} classes. "
                "Set model.num_classes."
            )
        return F.one_hot(upload(labels, self.mean.device), self.num_classes).float()
