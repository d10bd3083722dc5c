"""The bottleneck ResNet (He et al., arXiv 1512.03385), and the same of stand-alone self-attention.

As in torchvision, the middle layer of a block has the stride. The text of SASA (Ramachandran et al., arXiv
1906.05909) gives each head a slice of the input channels. Its parameter counts need dense projections, and we
follow the counts.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from densevit.checkpoints.reading import State
from densevit.checkpoints.resnet import convert_resnet, fold_norms
from densevit.errors import UserError, unknown_name
from densevit.layers.convolutions import FoldedConv, conv, may_pack
from densevit.layers.residual import Residual, add_branch, drop_path_rates
from densevit.layers.sasa import SASA, BlockAttention
from densevit.models.backbones.base import Weights
from densevit.models.backbones.residual_network import ResidualNetwork, norm_layer
from densevit.ops.cpu import packed
from densevit.registry import MODELS

Layer = Callable[..., nn.Module]
# The values of each of SASA's stems.
STEMS = {"conv": None, "attention": "spatial", "attention_plain": "plain", "attention_conv": "conv"}


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    width: int = 64
    heads: int = 8  # of SASA's attention


class Bottleneck(Residual):
    """ReLU(shortcut + branch), made of the given kinds of convolution and norm."""

    branch: Any
    shortcut: Any

    def __init__(
        self, inputs: int, width: int, stride: int, dilation: int, conv: Layer, norm: Layer, drop_path: float
    ) -> None:
        branch = OrderedDict(
            conv1=conv(inputs, width), bn1=norm(width), relu1=nn.ReLU(inplace=True),
            conv2=conv(width, width, 3, stride, dilation), bn2=norm(width), relu2=nn.ReLU(inplace=True),
            conv3=conv(width, 4 * width), bn3=norm(4 * width),
        )  # fmt: skip
        super().__init__("conv", nn.Identity(), nn.Sequential(branch), drop_path)
        self.shortcut = nn.Identity()
        if stride != 1 or inputs != 4 * width:
            self.shortcut = nn.Sequential(conv(inputs, 4 * width, 1, stride), norm(4 * width))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        if self.training and (isinstance(self.drop_path, Tensor) or self.drop_path):
            return add_branch(self.shortcut(x), self.branch(x), self.drop_path).relu_()
        return self.branch(x).add_(self.shortcut(x)).relu_()

    def predict_(self, x: Tensor) -> Tensor:
        """`forward` on packed weights. Without a convolution in the shortcut, it overwrites `x`."""
        y = x
        for layer in (self.branch.conv1, self.branch.conv2):
            y = layer.packed(y)(y, "relu")
        total = x if isinstance(self.shortcut, nn.Identity) else self.shortcut[0].packed(x)(x)
        return self.branch.conv3.packed(y).add_relu_(total, y)


_PASSIVE = (Bottleneck, nn.Sequential, nn.ModuleList, nn.Identity, nn.ReLU)


@MODELS.register_module()
class ResNet(ResidualNetwork):
    """See `Backbone` for the usual arguments.

    Args:
        dilated: DC5, whose last stage keeps stride 16 and dilates from its second block on.
        frozen_norm: Makes each BatchNorm a fixed scale and shift, which its convolution applies.
        widths: The inner width of each stage, in place of the size's width and its doublings.
    """

    family = "resnet"
    archs: ClassVar[Mapping[str, Any]] = {"r50": Sizes((3, 4, 6, 3)), "r101": Sizes((3, 4, 23, 3))}
    imagenet: ClassVar[Mapping[str, Weights]] = {
        "r50": Weights("torchvision://resnet50"),
        "r101": Weights("torchvision://resnet101"),
    }

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "r50",
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        dilated: bool = False,
        frozen_norm: bool = False,
        widths: Sequence[int] | None = None,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch)
        widths = widths or [sizes.width * 2**stage for stage in range(len(sizes.depths))]
        dilations = [1] * (len(widths) - 1) + [2 if dilated else 1]
        channels = [4 * width for width in widths]
        strides = [4 * 2**stage // dilation for stage, dilation in enumerate(dilations)]
        super().__init__(arch, channels, strides, **usual)
        self.frozen_norm = frozen_norm
        convolution: Layer = FoldedConv if frozen_norm else conv
        norm: Layer = nn.Identity if frozen_norm else partial(norm_layer, norm_cfg)

        inputs = widths[0]
        self.stem = nn.Sequential(
            OrderedDict(
                conv1=convolution(in_channels, inputs, 7, stride=2),
                bn1=norm(inputs),
                pool=nn.MaxPool2d(3, stride=2, padding=1),
                relu=nn.ReLU(),  # it commutes with the pooling, after which the map is smaller
            )
        )
        self.stages = nn.ModuleList()
        for stage, rates in enumerate(drop_path_rates(drop_path_rate, list(sizes.depths))):
            blocks = nn.ModuleList()
            for rate in rates:
                stride = 2 // dilations[stage] if stage and not blocks else 1
                dilation = dilations[stage] if blocks else 1
                block = Bottleneck(inputs, widths[stage], stride, dilation, convolution, norm, rate)
                if frozen_norm:  # nothing normalises random values, so the branches start small
                    block.branch.conv3.scale.fill_(sum(sizes.depths) ** -0.5)
                blocks.append(block)
                inputs = channels[stage]
            self.stages.append(blocks)
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        if self.training or not (packed.suits(images) and may_pack(self.stages.modules(), _PASSIVE)):
            yield from super().forward_stages(images)
            return
        x = self.stem(images.contiguous(memory_format=torch.channels_last))
        for stage in self.stages:
            x = x.clone() if isinstance(stage[0].shortcut, nn.Identity) else x  # it has been handed out
            for block in stage:
                x = block.predict_(x)
            yield x

    def convert_weights(self, state: State) -> State:
        state = convert_resnet(state)
        return fold_norms(state) if self.frozen_norm else state


@MODELS.register_module()
class FrozenResNet(ResNet):
    """DETR's settings: frozen norms, a frozen first stage, and only the last map."""

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "r50",
        dilated: bool = False,
        out_indices: Sequence[int] = (3,),
        frozen_stages: int = 1,
        **usual: Any,
    ) -> None:
        usual |= dict(out_indices=out_indices, frozen_stages=frozen_stages)
        super().__init__(arch, norm_cfg=None, dilated=dilated, frozen_norm=True, **usual)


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
        stem: str = "conv",
        attention_stages: Sequence[int] = (0, 1, 2, 3),
        width_multiplier: float = 1.0,
        window: int = 7,
        position: str = "relative",
        keys: bool = True,
        scaled: bool = False,
        masked: bool = True,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch)
        stages = range(len(sizes.depths))
        if stem not in STEMS:
            raise unknown_name("stem", stem, STEMS)
        if not set(attention_stages) <= set(stages):
            raise UserError(f"attention_stages={attention_stages} must be among 0 to {stages[-1]}.")
        unit = 2 * sizes.heads  # each head splits its width between rows and columns
        widths = [max(round(sizes.width * width_multiplier * 2**stage / unit), 1) * unit for stage in stages]
        usual = dict(in_channels=in_channels, dilated=False, frozen_norm=False, **usual)
        super().__init__(arch, widths=widths, **usual)

        if values := STEMS[stem]:
            self.stem.conv1, self.stem.pool = BlockAttention(in_channels, widths[0], values), nn.MaxPool2d(4)
        settings = (window, sizes.heads, position, keys, scaled, masked)
        for stage in sorted(set(attention_stages)):
            for block in self.stages[stage]:
                stride = block.branch.conv2.stride[0]
                block.branch.conv2 = SASA(widths[stage], widths[stage], stride, *settings)
                block.kind = "attention"
        self.freeze()
