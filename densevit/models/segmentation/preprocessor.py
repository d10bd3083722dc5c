"""mmseg's data preprocessor, without its wait for the device."""

from copy import copy
from typing import Any

from mmseg.models import data_preprocessor

from densevit.registry import MODELS


@MODELS.register_module()
class SegDataPreProcessor(data_preprocessor.SegDataPreProcessor):
    """Swaps BGR and RGB by a flip. mmseg indexes by a list, which it uploads, and waits, for each image."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        if not self.channel_conversion or len(data["inputs"][0]) != 3:
            return super().forward(data, training)
        unswapping = copy(self)
        unswapping.channel_conversion = False
        flipped = [image.flip(0) for image in self.cast_data(data["inputs"])]
        return unswapping.forward(dict(data, inputs=flipped), training)
