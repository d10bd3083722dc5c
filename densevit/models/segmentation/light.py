"""The segmentor of `densevit train segmentation`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from densevit.layers.detail_decoder import STRIDES, Unpatch, doubled
from densevit.models.light import WIDTHS, Light
from densevit.models.segmentation.heads import CoarseLossHead
from densevit.models.segmentation.segmentor import EncoderDecoder
from densevit.registry import MODELS

LEVELS = STRIDES[2:]


@MODELS.register_module()
class LightSegmentor(Light, EncoderDecoder):
    """An EncoderDecoder with a `DetailDecoder` of these `widths`, for which it sizes its `LightHead`."""

    recipe: ClassVar = Light.recipe | dict(balance=0.25)
    cpu_recipe: ClassVar = Light.cpu_recipe | dict(whole=512, window=256)

    def __init__(
        self, decode_head: Mapping[str, Any], widths: tuple[int, ...] = WIDTHS, **options: Any
    ) -> None:
        super().__init__(decode_head=dict(decode_head, in_channels=[widths[0], *widths[2:]]), **options)
        self.add_decoder(widths, LEVELS)

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        """The images come last, for the head to leave out what is only padding."""
        return *super().extract_feat(images), images


@MODELS.register_module()
class LightHead(CoarseLossHead):
    """Sums logits from the tokens and from both levels.

    The tokens' are a probe's, which learns rare classes within a few hundred steps. The levels add the edges.
    """

    def __init__(self, in_channels: Sequence[int], **options: Any) -> None:
        fixed = dict(in_index=[0, 1, 2], input_transform="multiple_select", dropout_ratio=0.0)
        super().__init__(in_channels, in_channels[2], **fixed, **options)
        self.token_classes = Unpatch(in_channels[0], self.out_channels, STRIDES[0] // LEVELS[0])
        self.level_classes = nn.Conv2d(in_channels[1], self.out_channels, 1)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        tokens, level, finest, images = inputs
        logits = doubled(self.token_classes(tokens) + self.level_classes(level)) + self.conv_seg(finest)
        return logits[:, :, : (images.shape[2] + 1) // 2, : (images.shape[3] + 1) // 2]
