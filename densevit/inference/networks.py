"""Models as plain functions of an RGB batch in 0 to 255, which is what an exported graph computes."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.models.backbones.base import Backbone, Weights


class Network(nn.Module):
    """`outputs` names the tensors that `forward` returns."""

    outputs: Sequence[str]

    def __init__(self, model: Any, preprocessor: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.preprocessor: Any = preprocessor
        self.eval()

    def normalise(self, images: Tensor) -> Tensor:
        # The hosts read BGR and these switches make it RGB. A classifier has neither: it reads RGB.
        switches = ("_channel_conversion", "channel_conversion")
        if not all(getattr(self.preprocessor, name, True) for name in switches):
            images = images.flip(1)
        return (images - getattr(self.preprocessor, "mean", 0.0)) / getattr(self.preprocessor, "std", 1.0)


class FeatureMaps(Network):
    def __init__(self, model: Any, preprocessor: Any) -> None:
        super().__init__(model, preprocessor)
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
    return FeatureMaps(backbone, ImgDataPreprocessor(weights.mean, weights.std, bgr_to_rgb=True))


def network_of(model: nn.Module, backbone_only: bool = False) -> Network:
    preprocessor = model.data_preprocessor
    if backbone_only:
        if not isinstance(getattr(model, "backbone", None), Backbone):
            raise UserError("--backbone-only exports densevit's backbones, and this model has another.")
        return FeatureMaps(model.backbone, preprocessor)
    # By name, so that exporting a detector does not import mmseg, nor a segmentor mmdet.
    if "densevit.DETR" in _kinds(model):
        return Detections(model, preprocessor)
    if "mmseg.UPerHead" in _kinds(getattr(model, "decode_head", None)):
        return LabelMaps(model, preprocessor)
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
