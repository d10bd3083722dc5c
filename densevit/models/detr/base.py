"""What DETR and RF-DETR share as mmdet detectors."""

from typing import Any

from mmdet.models.detectors import BaseDetector
from torch import Tensor

from densevit.checkpoints.filling import match_state, under
from densevit.checkpoints.reading import State
from densevit.errors import UserError


class QueryDetector(BaseDetector):
    """A subclass has a `backbone`, class layers named `heads.classes`, and a method `convert_weights`."""

    class_argument, class_layer = "num_classes", "classes"

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        return self.backbone(images)

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        """Converts and verifies for the hosts' loaders too, which go on to report a class layer's shape."""
        result = match_state(self, under(state_dict, prefix))
        if fault := result.fault(may_differ=[key for key in result.own if "heads.classes." in key]):
            raise UserError(f"The weights do not fit this {type(self).__name__}: {fault}.")
        for key in [key for key in state_dict if key.startswith(prefix)]:
            del state_dict[key]
        state_dict.update({prefix + key: value for key, value in result.given.items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
