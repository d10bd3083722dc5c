"""The bottleneck ResNet (He et al., arXiv 1512.03385). As in torchvision, its 3x3 layers have the stride."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from densevit.checkpoints.reading import State
from densevit.checkpoints.resnet import convert_resnet, fold_norms
from densevit.layers.convolutions import FoldedConv, conv
from densevit.layers.residual import Residual, add_branch, drop_path_rates
from densevit.layers.units import Unit, residual_units
from densevit.models.backbones.base import Backbone, Weights
from densevit.registry import MODELS

Layer = Callable[..., nn.Module]


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    width: int = 64


def norm_layer(norm_cfg: dict | None, width: int) -> nn.Module:
    return build_norm_layer(norm_cfg or dict(type="BN"), width)[1]


class Bottleneck(Residual):
    """ReLU(shortcut + branch), made of the given kinds of convolution and norm."""

    branch: Any

    def __init__(
        self, inputs: int, width: int, stride: int, dilation: int, conv: Layer, norm: Layer, drop_path: float
    ) -> None:
        branch = OrderedDict(
            conv1=conv(inputs, width), bn1=norm(width), relu1=nn.ReLU(inplace=True),
            conv2=conv(width, width, 3, stride, dilation), bn2=norm(width), relu2=nn.ReLU(inplace=True),
            conv3=conv(width, 4 * width), bn3=norm(4 * width),
        )  # fmt: skip
        super().__init__("conv", nn.Identity(), nn.Sequential(branch), drop_path)
        self.shortcut: nn.Module = nn.Identity()
        if stride != 1 or inputs != 4 * width:
            self.shortcut = nn.Sequential(conv(inputs, 4 * width, 1, stride), norm(4 * width))

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        rate = self.drop_path if self.training else 0.0
        return add_branch(self.shortcut(x), self.branch(x), rate).relu_()


class ResidualNetwork(Backbone):
    """A stem, then stages that are lists of `Residual`s on NCHW maps."""

    stem: Any
    stages: Any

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
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
        dilated: bool = False,
        frozen_norm: bool = False,
        widths: Sequence[int] | None = None,
    ) -> None:
        sizes = self.sizes(arch)
        widths = widths or [sizes.width * 2**stage for stage in range(len(sizes.depths))]
        dilations = [1] * (len(widths) - 1) + [2 if dilated else 1]
        channels = [4 * width for width in widths]
        strides = [4 * 2**stage // dilation for stage, dilation in enumerate(dilations)]
        super().__init__(arch, channels, strides, out_indices, frozen_stages, norm_eval, with_cp, init_cfg)
        self.frozen_norm = frozen_norm
        convolution: Layer = FoldedConv if frozen_norm else conv
        norm: Layer = nn.Identity if frozen_norm else partial(norm_layer, norm_cfg)

        inputs = widths[0]
        self.stem = nn.Sequential(
            OrderedDict(
                conv1=convolution(3, inputs, 7, stride=2),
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
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(
            arch,
            out_indices,
            frozen_stages,
            with_cp=with_cp,
            init_cfg=init_cfg,
            dilated=dilated,
            frozen_norm=True,
        )
