"""Models as plain functions of an RGB batch in 0 to 255, which is what an exported graph computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.models.backbones.base import Backbone, Weights


class Normalise(nn.Module):
    """`mean` and `std` are in the order of the model's channels, which `bgr` reverses."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, mean: Sequence[float] | Tensor, std: Sequence[float] | Tensor, bgr: bool = False
    ) -> None:
        super().__init__()
        self.bgr = bgr
        self.register_buffer("mean", torch.as_tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.as_tensor(std, dtype=torch.float32).view(-1, 1, 1))

    @classmethod
    def like(cls, preprocessor: nn.Module) -> "Normalise":
        """What a data preprocessor does to an image that it gets in BGR."""
        swaps = any(
            getattr(preprocessor, name, False) for name in ("channel_conversion", "_channel_conversion")
        )
        return cls(getattr(preprocessor, "mean", [0.0]), getattr(preprocessor, "std", [1.0]), bgr=not swaps)

    def forward(self, images: Tensor) -> Tensor:
        return ((images.flip(1) if self.bgr else images) - self.mean) / self.std


class Network(nn.Module):
    """`outputs` names the tensors that `forward` returns."""

    outputs: Sequence[str]

    def __init__(self, model: Any, normalise: Normalise) -> None:
        super().__init__()
        self.model: Any = model
        self.normalise = normalise
        self.eval()


class FeatureMaps(Network):
    def __init__(self, model: Any, normalise: Normalise) -> None:
        super().__init__(model, normalise)
        self.outputs = [f"stage{index}" for index in model.out_indices]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.model(self.normalise(images)))


class LabelMaps(Network):
    """Labels at the input's size, and the head's logits at their own."""

    outputs = ("labels", "logits")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        head = self.model.decode_head
        logits = head(self.model.extract_feat(self.normalise(images)))
        full = F.interpolate(logits, images.shape[2:], mode="bilinear", align_corners=head.align_corners)
        labels = (full[:, 0].sigmoid() > head.threshold).long() if head.out_channels == 1 else full.argmax(1)
        return labels, logits


class Detections(Network):
    """Corners are fractions of the image, so they hold for the original as for its resized copy."""

    outputs = ("boxes", "scores", "labels")

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        from densevit.models.detr.heads import detections

        logits, boxes = self.model.heads(self.model.decode(self.normalise(images))[-1])
        return detections(logits, boxes, torch.ones(1, 2))


def backbone_network(backbone: Backbone) -> Network:
    """A backbone without a config, normalised as for its family's published weights."""
    weights = backbone.imagenet.get(str(backbone.arch), Weights(""))
    return FeatureMaps(backbone, Normalise(weights.mean, weights.std))


def network_of(model: nn.Module, backbone_only: bool = False) -> Network:
    normalise = Normalise.like(model.get_submodule("data_preprocessor"))
    if backbone_only:
        if not isinstance(getattr(model, "backbone", None), Backbone):
            raise UserError("--backbone-only exports densevit's backbones, and this model has another.")
        return FeatureMaps(model.backbone, normalise)
    # By name, so that exporting a detector does not import mmseg, nor a segmentor mmdet.
    if "densevit.DETR" in _kinds(model):
        return Detections(model, normalise)
    if "mmseg.UPerHead" in _kinds(getattr(model, "decode_head", None)):
        return LabelMaps(model, normalise)
    raise UserError(f"Cannot export this {type(model).__name__}: {_reason(model)}.")


def _kinds(part: object) -> set[str]:
    return {f"{kind.__module__.partition('.')[0]}.{kind.__name__}" for kind in type(part).__mro__}


def _reason(model: nn.Module) -> str:
    kinds = _kinds(model)
    if "mmdet.DETR" in kinds:
        return "it is mmdet's. Its weights load into densevit.DETR, so export them with detr_r50_coco"
    if kinds & {"mmdet.SingleStageDetector", "mmdet.TwoStageDetector"}:
        why = "it selects its detections in Python, image by image, which one graph cannot hold"
    else:
        why = "export covers backbones, UperNet and densevit.DETR"
    return f"{why}. Add --backbone-only to export its backbone"
