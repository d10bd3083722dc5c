"""Any of timm's classifiers, as a teacher or as a model to compare with."""

from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import rename
from densevit.errors import UserError, unknown_name
from densevit.models.classification.base import BaseClassifier
from densevit.registry import MODELS


def import_timm(model: str) -> Any:
    if find_spec("timm") is None:
        raise UserError(f"The model {model} comes from timm. Run `pip install timm`.")
    return import_module("timm")


@MODELS.register_module()
class TimmClassifier(BaseClassifier):
    """`name` is timm's, such as "resnet50". It sets the default normalisation, and loads no weights."""

    def __init__(
        self, name: str, num_classes: int = 1000, data_preprocessor: Mapping | None = None, **usual: Any
    ) -> None:
        timm = import_timm(name)
        if not timm.is_model(name):
            raise unknown_name("timm model", name, timm.list_models())
        network = timm.create_model(name, num_classes=num_classes)
        own = {key: [255 * value for value in network.pretrained_cfg[key]] for key in ("mean", "std")}
        super().__init__(num_classes, data_preprocessor={**own, **(data_preprocessor or {})}, **usual)
        self.backbone = network

    def head_logits(self, images: Tensor) -> list[Tensor]:
        return [self.backbone(images)]

    def convert_weights(self, state: State) -> State:
        return rename(state, [(r"^(?!backbone\.)", "backbone.")])
