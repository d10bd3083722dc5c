"""ResNets of stand-alone self-attention (Ramachandran et al., arXiv 1906.05909).

The paper's text gives each head a slice of the input channels. Its parameter counts need dense projections,
and we follow the counts. With no attention stage, this is the ordinary ResNet, and loads its weights.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import nn

from densevit.errors import UserError, unknown_name
from densevit.layers.sasa import SASA, BlockAttention
from densevit.models.backbones.resnet import ResNet
from densevit.registry import MODELS

# The values of each attention stem.
STEMS = {"conv": None, "attention": "spatial", "attention_plain": "plain", "attention_conv": "conv"}


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    width: int = 64
    heads: int = 8


@MODELS.register_module()
class SASAResNet(ResNet):
    """See `Backbone` for the usual arguments, and `layers.sasa.SASA` for `window` and those after it.

    Args:
        stem: "conv", or "attention" with spatially aware values. "attention_plain" has ordinary values,
            and "attention_conv" takes them from a 3x3 convolution.
        attention_stages: The stages, from 0, that attend. The others keep their 3x3 convolutions.
        width_multiplier: Scales every layer.
    """

    family = "sasa"
    archs: ClassVar = {
        "resnet26": Sizes((1, 2, 4, 1)),
        "resnet38": Sizes((2, 3, 5, 2)),
        "resnet50": Sizes((3, 4, 6, 3)),
    }
    imagenet: ClassVar = {}

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "resnet50",
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
        stem: str = "conv",
        attention_stages: Sequence[int] = (0, 1, 2, 3),
        width_multiplier: float = 1.0,
        window: int = 7,
        position: str = "relative",
        keys: bool = True,
        scaled: bool = False,
        masked: bool = True,
    ) -> None:
        sizes = self.sizes(arch)
        stages = range(len(sizes.depths))
        if stem not in STEMS:
            raise unknown_name("stem", stem, STEMS)
        if not set(attention_stages) <= set(stages):
            raise UserError(f"attention_stages={attention_stages} must be among 0 to {stages[-1]}.")
        unit = 2 * sizes.heads  # each head splits its width between rows and columns
        widths = [max(round(sizes.width * width_multiplier * 2**stage / unit), 1) * unit for stage in stages]
        usual = (arch, out_indices, frozen_stages, norm_eval, norm_cfg, drop_path_rate, with_cp, init_cfg)
        super().__init__(*usual, widths=widths)

        if values := STEMS[stem]:
            self.stem.conv1, self.stem.pool = BlockAttention(widths[0], values), nn.MaxPool2d(4)
        settings = (window, sizes.heads, position, keys, scaled, masked)
        for stage in sorted(set(attention_stages)):
            for block in self.stages[stage]:
                stride = block.branch.conv2.stride[0]
                block.branch.conv2 = SASA(widths[stage], widths[stage], stride, *settings)
                block.kind = "attention"
        self.freeze()
