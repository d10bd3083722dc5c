"""An image classifier on any of our backbones."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from densevit.checkpoints.classifier import convert_classifier
from densevit.errors import UserError
from densevit.layers.mlp import init_linears
from densevit.models.backbones.base import Backbone
from densevit.models.classification.base import BaseClassifier
from densevit.registry import MODELS


@MODELS.register_module()
class Classifier(BaseClassifier):
    """A Linear on the backbone's pooled feature, and a second one on its distillation token, if any.

    Args:
        zero_head: Starts the Linear at zero, as MLP-Mixer's recipe does.
    """

    convert_weights = staticmethod(convert_classifier)

    def __init__(
        self, backbone: Mapping[str, Any], num_classes: int = 1000, zero_head: bool = False, **usual: Any
    ) -> None:
        super().__init__(num_classes, **usual)
        family = MODELS.get(backbone["type"]) if isinstance(backbone["type"], str) else backbone["type"]
        if not (isinstance(family, type) and issubclass(family, Backbone)):
            raise UserError(
                f"{backbone['type']} is not one of densevit's backbones, such as densevit.ViT. "
                "For a model of timm, use densevit.TimmClassifier."
            )
        self.backbone = MODELS.build({**backbone, **family.classifier_options})
        width = self.backbone.out_channels[-1]
        self.heads = nn.ModuleList(nn.Linear(width, num_classes) for _ in range(self.backbone.pooled_count))
        init_linears(self.heads)
        if zero_head:
            for parameter in self.heads.parameters():
                nn.init.zeros_(parameter)

    def head_logits(self, images: Tensor) -> list[Tensor]:
        return [head(x) for head, x in zip(self.heads, self.backbone.pooled(images), strict=True)]
