"""The segmentor of `densevit train segmentation`."""

from typing import Any, ClassVar

from torch import Tensor

from densevit.layers.detail_decoder import STRIDES
from densevit.models.light import Light
from densevit.models.segmentation.segmentor import EncoderDecoder
from densevit.registry import MODELS


@MODELS.register_module()
class LightSegmentor(Light, EncoderDecoder):
    """An EncoderDecoder whose heads read a `DetailDecoder`'s levels, which have these `widths`."""

    recipe: ClassVar = Light.recipe | dict(balance=0.25)

    def __init__(self, widths: tuple[int, ...] = (128, 64, 32), **options: Any) -> None:
        super().__init__(**options)
        self.add_decoder(widths, len(STRIDES))

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        height, width = images.shape[2:]
        return tuple(
            level[:, :, : (height + stride - 1) // stride, : (width + stride - 1) // stride]
            for level, stride in zip(super().extract_feat(images), STRIDES, strict=True)
        )
