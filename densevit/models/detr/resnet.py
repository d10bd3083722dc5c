"""DETR's backbone: a bottleneck ResNet (He et al., 2016) whose BatchNorm is frozen entirely."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.checkpoints.reading import State
from densevit.layers.units import Unit, conv_unit, entry_unit
from densevit.models.backbones.base import Backbone, Weights
from densevit.models.detr.conversion import convert_resnet
from densevit.models.detr.rounding import as_original
from densevit.registry import MODELS


@dataclass(frozen=True)
class Arch:
    depths: tuple[int, int, int, int]
    width: int = 64


class FoldedConv(nn.Conv2d):
    """A convolution and a frozen BatchNorm, which is a fixed `scale` and `shift` of each channel.

    Scaling the weight instead of the output gives the same function and gradients, and keeps one map fewer.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self, inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1, scale: float = 1.0
    ) -> None:
        super().__init__(inputs, outputs, size, stride, size // 2 * dilation, dilation, bias=False)
        self.register_buffer("scale", torch.full((outputs, 1, 1, 1), scale))
        self.register_buffer("shift", torch.zeros(outputs))

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        if as_original(x):
            y = self._conv_forward(x, self.weight.clone(memory_format=torch.contiguous_format), None)
            return y.mul_(self.scale[:, 0]).add_(self.shift[:, None, None])
        return self._conv_forward(x, self.weight * self.scale, self.shift)


class Bottleneck(nn.Module):
    compiled_methods = ("forward",)

    def __init__(self, inputs: int, width: int, stride: int, dilation: int, scale: float) -> None:
        super().__init__()
        self.conv1 = FoldedConv(inputs, width, 1)
        self.conv2 = FoldedConv(width, width, 3, stride, dilation)
        self.conv3 = FoldedConv(width, 4 * width, 1, scale=scale)
        self.shortcut = nn.Identity() if inputs == 4 * width else FoldedConv(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv3(self.conv2(self.conv1(x).relu_()).relu_())
        return branch.add_(self.shortcut(x)).relu_()


@MODELS.register_module()
class FrozenResNet(Backbone):
    """`dilated` gives DC5: the last stage keeps stride 16 and dilates, from its second block on."""

    family = "frozen_resnet"
    archs: ClassVar = {"r50": Arch((3, 4, 6, 3)), "r101": Arch((3, 4, 23, 3))}
    imagenet: ClassVar = {
        "r50": Weights("torchvision://resnet50"),
        "r101": Weights("torchvision://resnet101"),
    }

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "r50",
        dilated: bool = False,
        out_indices: Sequence[int] = (3,),
        frozen_stages: int = 1,
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        sizes = self.sizes(arch)
        widths = [sizes.width * 2**stage for stage in range(4)]
        channels = [4 * width for width in widths]
        strides = (4, 8, 16, 16 if dilated else 32)
        super().__init__(arch, channels, strides, out_indices, frozen_stages, False, with_cp, init_cfg)
        # Nothing normalises a network that starts from random values, so its branches start small.
        scale = sum(sizes.depths) ** -0.5
        self.stem = FoldedConv(3, sizes.width, 7, stride=2)
        self.stages = nn.ModuleList()
        for stage, (inputs, width, depth) in enumerate(
            zip([sizes.width, *channels], widths, sizes.depths, strict=False)
        ):
            dilation = 2 if dilated and stage == 3 else 1
            first = Bottleneck(inputs, width, 1 if stage == 0 else 2 // dilation, 1, scale)
            rest = (Bottleneck(4 * width, width, 1, dilation, scale) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first, *rest))
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        layout = torch.contiguous_format if as_original(images) else torch.channels_last
        x = self.stem(images.contiguous(memory_format=layout))
        x = F.max_pool2d(x, 3, stride=2, padding=1).relu()  # the two commute, and this map is the smaller
        for stage in self.stages:
            for block in stage.children():
                x = self.run(block, x)
            yield x

    def units(self) -> Iterator[Unit]:
        blocks = [block for block in self.modules() if isinstance(block, Bottleneck)]
        yield entry_unit(0, blocks[0])
        yield from (conv_unit(block, block.conv3) for block in blocks)

    def stage_parts(self) -> list[list[nn.Module | nn.Parameter]]:
        return [[part] for part in (self.stem, *self.stages)]

    def convert_weights(self, state: State) -> State:
        return convert_resnet(state)
