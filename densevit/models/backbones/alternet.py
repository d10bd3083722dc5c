"""AlterNet (Park and Kim, arXiv 2202.06709): a pre-activation ResNet with attention late in each stage.

The authors' code needs maps that the window divides. We pad others, and mask the padding.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from densevit.errors import UserError, unknown_name
from densevit.layers.convolutions import conv
from densevit.layers.linear import Linear
from densevit.layers.patches import pad_to_multiple
from densevit.layers.positions import offset_index
from densevit.layers.residual import Residual, add_branch, drop_path_rates
from densevit.layers.window_partition import join_windows, split_windows
from densevit.models.backbones.residual_network import ResidualNetwork, norm_layer
from densevit.ops import backend
from densevit.ops.attention import attention
from densevit.registry import MODELS

STEM_STRIDES = {"imagenet": 4, "cifar": 1}


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    attention: Sequence[int]  # how many blocks of each stage attend
    bottleneck: bool = True
    width: int = 64
    heads: Sequence[int] = (3, 6, 12, 24)
    head_width: int = 64

    def layout(self) -> list[str]:
        """Each stage is conv blocks, then pairs of a conv and an attention block."""
        return ["c" * (n - 2 * m) + "cA" * m for n, m in zip(self.depths, self.attention, strict=True)]


class ConvBlock(Residual):
    """Where the shape changes, the shortcut is a convolution of the activated input."""

    def __init__(
        self, channels: int, width: int, bottleneck: bool, stride: int, norm: Callable, drop_path: float
    ) -> None:
        outputs = 4 * width if bottleneck else width
        if bottleneck:
            convs = [conv(channels, width), conv(width, width, 3, stride), conv(width, outputs)]
        else:
            convs = [conv(channels, width, 3, stride), conv(width, width, 3)]
        branch = nn.Sequential(convs[0])
        for layer in convs[1:]:
            branch.extend([norm(width), nn.ReLU(inplace=True), layer])
        super().__init__("conv", nn.Sequential(norm(channels), nn.ReLU(inplace=True)), branch, drop_path)
        self.shortcut = conv(channels, outputs, 1, stride) if stride != 1 or channels != outputs else None

    def forward(self, x: Tensor, *context: Any) -> Tensor:
        activated = self.norm(x)
        shortcut = x if self.shortcut is None else self.shortcut(activated)
        return add_branch(shortcut, self.branch(activated), self.drop_path if self.training else 0.0)


class WindowAttention(nn.Module):
    """Attention inside unshifted windows of an NCHW map, with one table of biases for all heads."""

    def __init__(self, channels: int, outputs: int, heads: int, head_width: int, window: int) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.qkv = Linear(channels, 3 * heads * head_width, bias=False)
        self.proj = Linear(heads * head_width, outputs)
        self.relative_position = nn.Parameter(0.02 * torch.randn(2 * window - 1, 2 * window - 1))

    def forward(self, x: Tensor) -> Tensor:
        batch, _, height, width = x.shape
        side = self.window
        tokens = pad_to_multiple(x.permute(0, 2, 3, 1), side)
        qkv = self.qkv(split_windows(tokens, side)).unflatten(2, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))

        index = offset_index(side, side - 1, x.device)
        bias = self.relative_position[index[:, None, :, None], index[None, :, None, :]].view(
            1, 1, side**2, -1
        )
        if backend.is_plain() or height % side or width % side:
            real = split_windows(pad_to_multiple(x.new_ones(batch, height, width, 1), side), side)
            bias = torch.where(real.mT[:, None] > 0, bias, -torch.inf)

        out = attention(q, k, v, bias).transpose(1, 2).flatten(2)
        out = join_windows(out, side, *tokens.shape[1:3])[:, :height, :width]
        return self.proj(out).permute(0, 3, 1, 2)


@MODELS.register_module()
class AlterNet(ResidualNetwork):
    """See `Backbone` for the usual arguments. Each output passes through a norm and a ReLU of its own.

    Args:
        layout: A word for each stage, with c for a conv block and A for an attention block, such as
            ("ccc", "cccA", "cccccA", "cAcA"). It replaces the size's depths and attention blocks.
        stem: "imagenet" has stride 4; "cifar" is one 3x3 convolution of stride 1.
        window: The side of the attention's windows.
    """

    family, span = "alternet", "window"
    archs: ClassVar = {
        "resnet18": Sizes((2, 2, 2, 2), (0, 1, 1, 1), bottleneck=False),
        "resnet34": Sizes((3, 4, 6, 4), (0, 1, 3, 2), bottleneck=False),
        "resnet50": Sizes((3, 4, 6, 4), (0, 1, 3, 2)),
        "resnet101": Sizes((3, 4, 23, 4), (0, 1, 3, 2)),
        "resnet152": Sizes((3, 8, 36, 4), (0, 1, 3, 2)),
    }

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "resnet50",
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        layout: Sequence[str] | None = None,
        stem: str = "imagenet",
        window: int = 7,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch)
        layout = sizes.layout() if layout is None else layout
        if stem not in STEM_STRIDES:
            raise unknown_name("stem", stem, STEM_STRIDES)
        words = [] if isinstance(layout, str) else layout
        if len(words) != len(sizes.heads) or not all(word and set(word) <= {"c", "A"} for word in words):
            raise UserError(
                f"layout={layout} must be {len(sizes.heads)} words of c and A, like {sizes.layout()}."
            )
        widths = [sizes.width * 2**stage for stage in range(len(layout))]
        channels = [4 * width if sizes.bottleneck else width for width in widths]
        strides = [STEM_STRIDES[stem] * 2**stage for stage in range(len(layout))]
        super().__init__(arch, channels, strides, **usual)
        norm = partial(norm_layer, norm_cfg)

        def attention_block(stage: int, drop_path: float) -> Residual:
            width, outputs = widths[stage], channels[stage]
            attend = WindowAttention(width, outputs, sizes.heads[stage], sizes.head_width, window)
            branch = nn.Sequential(conv(outputs, width), norm(width), attend)
            return Residual("attention", nn.Sequential(norm(outputs), nn.GELU()), branch, drop_path)

        inputs = sizes.width
        if stem == "cifar":
            self.stem = nn.Sequential(conv(in_channels, inputs, 3))
        else:
            self.stem = nn.Sequential(
                conv(in_channels, inputs, 7, stride=2), nn.MaxPool2d(3, stride=2, padding=1)
            )
        self.stages = nn.ModuleList()
        for stage, rates in enumerate(drop_path_rates(drop_path_rate, [len(word) for word in layout])):
            blocks = nn.ModuleList()
            for letter, rate in zip(layout[stage], rates, strict=True):
                stride = 2 if stage and not blocks else 1
                if letter == "c":
                    blocks.append(ConvBlock(inputs, widths[stage], sizes.bottleneck, stride, norm, rate))
                elif inputs == channels[stage]:
                    blocks.append(attention_block(stage, rate))
                else:
                    raise UserError(
                        f"The stage {layout[stage]!r} must begin with c: only a conv block changes shape."
                    )
                inputs = channels[stage]
            self.stages.append(blocks)
        self.out_norms = nn.ModuleDict({str(stage): norm(channels[stage]) for stage in self.out_indices})
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        for index, x in enumerate(super().forward_stages(images)):
            yield self.out_norms[str(index)](x).relu_() if str(index) in self.out_norms else x

    def may_stay_new(self, key: str) -> bool:
        return key.startswith("out_norms.") and not key.startswith(f"out_norms.{len(self.stages) - 1}.")
