"""mmdet's data preprocessor, without its wait for the device."""

from copy import copy
from typing import Any

from mmdet.models import data_preprocessors

from densevit.registry import MODELS


@MODELS.register_module()
class DetDataPreprocessor(data_preprocessors.DetDataPreprocessor):
    """Swaps BGR and RGB by a flip. mmdet indexes by a list, which it uploads, and waits, for each image."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        if not self._channel_conversion:
            return super().forward(data, training)
        unswapping = copy(self)
        unswapping._channel_conversion = False
        flipped = [image[:3].flip(0) for image in self.cast_data(data["inputs"])]
        return unswapping.forward(dict(data, inputs=flipped), training)
