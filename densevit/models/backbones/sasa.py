"""ResNets of stand-alone self-attention (Ramachandran et al., arXiv 1906.05909).

The paper's text gives each head a slice of the input channels. Its parameter counts need dense projections,
and we follow the counts. With no attention stage, this is the ordinary ResNet, and loads its weights.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from densevit.checkpoints.reading import State
from densevit.checkpoints.resnet import convert_resnet
from densevit.errors import UserError, unknown_name
from densevit.layers.convolutions import conv
from densevit.layers.residual import Residual, add_branch, drop_path_rates
from densevit.layers.sasa import SASA, BlockAttention
from densevit.layers.units import Unit, residual_units
from densevit.models.backbones.base import Backbone
from densevit.registry import MODELS

# The values of each attention stem.
STEMS = {"conv": None, "attention": "spatial", "attention_plain": "plain", "attention_conv": "conv"}


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    width: int = 64
    heads: int = 8


class Bottleneck(Residual):
    """ReLU(shortcut + branch). The `spatial` layer in the middle of the branch carries the stride."""

    def __init__(
        self, channels: int, width: int, stride: int, spatial: nn.Module, norm: Callable, drop_path: float
    ) -> None:
        branch = OrderedDict(
            conv1=conv(channels, width), bn1=norm(width), relu1=nn.ReLU(inplace=True),
            conv2=spatial, bn2=norm(width), relu2=nn.ReLU(inplace=True),
            conv3=conv(width, 4 * width), bn3=norm(4 * width),
        )  # fmt: skip
        kind = "attention" if isinstance(spatial, SASA) else "conv"
        super().__init__(kind, nn.Identity(), nn.Sequential(branch), drop_path)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or channels != 4 * width:
            self.shortcut = nn.Sequential(conv(channels, 4 * width, 1, stride), norm(4 * width))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        rate = self.drop_path if self.training else 0.0
        return add_branch(self.shortcut(x), self.branch(x), rate).relu_()


@MODELS.register_module()
class SASAResNet(Backbone):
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
        channels, strides = [4 * width for width in widths], [4 * 2**stage for stage in stages]
        super().__init__(arch, channels, strides, out_indices, frozen_stages, norm_eval, with_cp, init_cfg)

        def norm(width: int) -> nn.Module:
            return build_norm_layer(norm_cfg or dict(type="BN"), width)[1]

        def spatial(stage: int, stride: int) -> nn.Module:
            width = widths[stage]
            if stage not in attention_stages:
                return conv(width, width, 3, stride)
            return SASA(width, width, stride, window, sizes.heads, position, keys, scaled, masked)

        values, inputs = STEMS[stem], widths[0]
        self.stem = nn.Sequential(
            OrderedDict(
                conv1=BlockAttention(inputs, values) if values else conv(3, inputs, 7, stride=2),
                bn1=norm(inputs),
                pool=nn.MaxPool2d(4) if values else nn.MaxPool2d(3, stride=2, padding=1),
                relu=nn.ReLU(),  # it commutes with the pooling, after which the map is smaller
            )
        )
        self.stages = nn.ModuleList()
        for stage, rates in enumerate(drop_path_rates(drop_path_rate, list(sizes.depths))):
            blocks = nn.ModuleList()
            for rate in rates:
                stride = 2 if stage and not blocks else 1
                blocks.append(Bottleneck(inputs, widths[stage], stride, spatial(stage, stride), norm, rate))
                inputs = channels[stage]
            self.stages.append(blocks)
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        x = self.run(self.stem, images.contiguous(memory_format=torch.channels_last))
        for stage in self.stages:
            for block in stage.children():
                x = self.run(block, x)
            yield x

    def units(self) -> Iterator[Unit]:
        yield Unit("stem", self.stem)
        yield from residual_units(self.stages)

    def stage_parts(self) -> list[list[nn.Module | nn.Parameter]]:
        return [[part] for part in (self.stem, *self.stages)]

    def convert_weights(self, state: State) -> State:
        return convert_resnet(state)
