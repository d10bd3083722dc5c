"""DMNet's head (Dynamic Multi-scale Filters for Semantic Segmentation), for maps in any memory layout."""

from typing import Any

from mmseg.models import decode_heads
from torch import Tensor, nn

from densevit.registry import MODELS


@MODELS.register_module()
class DMHead(decode_heads.DMHead):
    """mmseg's views a batch's channels as one axis, which fails on a channels-last map."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for module in self.dcm_modules:
            module.input_redu_conv.register_forward_hook(_contiguous)
            module.filter_gen_conv.register_forward_hook(_contiguous)


def _contiguous(layer: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.contiguous()
