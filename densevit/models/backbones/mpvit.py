"""MPViT: Multi-Path Vision Transformer for Dense Prediction (Lee et al., arXiv 2112.11010).

A stage's paths have equal shapes, so they run as one: tokens are [B, H, W, paths, C], and each layer
stacks the weights of all paths. The function is the paper's.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.checkpoints.mpvit import convert_mpvit
from densevit.errors import UserError, unknown_name
from densevit.layers.mlp import NormedMLP, init_linears
from densevit.layers.paths import PathLinear, PathNorm
from densevit.layers.recompute import recompute
from densevit.layers.residual import Residual, drop_path_rates
from densevit.layers.units import Unit, channels_last, residual_units
from densevit.models.backbones.base import Backbone, Weights
from densevit.ops.convolutions import depthwise
from densevit.ops.factorized_attention import factorized_attention
from densevit.registry import MODELS

HEADS_BY_WINDOW = {3: 2, 5: 3, 7: 3}  # how many heads use each kernel size in the position term
HEADS = sum(HEADS_BY_WINDOW.values())


@dataclass(frozen=True)
class Sizes:
    widths: Sequence[int]
    depths: Sequence[int]
    mlp_ratio: int = 4
    paths: Sequence[int] = (2, 3, 3, 3)


class Attention(nn.Module):
    def __init__(self, paths: int, width: int) -> None:
        super().__init__()
        self.norm = PathNorm(paths, width, eps=1e-6)
        self.qkv = PathLinear(paths, width, 3 * width)
        self.proj = PathLinear(paths, width, width)

    def forward(self, x: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        qkv = recompute(lambda x: self.qkv(self.norm(x)), x, cheap=True).unflatten(-1, (3, HEADS, -1))
        return recompute(self._attend, qkv, kernel, bias, cheap=True)

    def _attend(self, qkv: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
        return self.proj(factorized_attention(qkv, kernel, bias).flatten(-2))


class Block(nn.Module):
    """One block of every path. The two position convolutions belong to the stage, which passes them in."""

    def __init__(self, paths: int, width: int, hidden: int, drop_path: float) -> None:
        super().__init__()
        each_path = (0, 3)  # a sample's paths are dropped independently
        self.attention = Residual("attention", nn.Identity(), Attention(paths, width), drop_path, each_path)
        fc1, fc2 = PathLinear(paths, width, hidden), PathLinear(paths, hidden, width)
        mlp = NormedMLP(PathNorm(paths, width, eps=1e-6), fc1, fc2)
        self.mlp = Residual("mlp", nn.Identity(), mlp, drop_path, each_path)

    def forward(self, x: Tensor, position: tuple[Tensor, Tensor], relative: tuple[Tensor, Tensor]) -> Tensor:
        x = x + depthwise(x.flatten(3), *position).view(x.shape)
        return self.mlp(self.attention(x, *relative))


class ConvNorm(nn.Module):
    """A convolution without bias, its norm, and Hardswish unless `linear`."""

    compiled_methods = ("forward",)

    def __init__(
        self,
        width: int,
        out_width: int,
        norm_cfg: dict,
        kernel: int = 1,
        stride: int = 1,
        groups: int = 1,
        linear: bool = False,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, out_width, kernel, stride, kernel // 2, groups=groups, bias=False)
        self.bn = build_norm_layer(norm_cfg, out_width)[1]
        self.linear = linear
        nn.init.normal_(self.conv.weight, std=math.sqrt(2 * groups / (kernel**2 * out_width)))

    def forward(self, x: Tensor) -> Tensor:
        x = self.bn(self.conv(x))
        return x if self.linear else F.hardswish(x)


class Stage(nn.Module):
    """Multi-scale patch embedding, the paths beside a local branch, and their interaction."""

    def __init__(
        self,
        sizes: Sizes,
        index: int,
        drop_paths: list[float],
        norm_cfg: dict,
        parallel: bool,
        summed: bool,
        local_branch: bool,
    ) -> None:
        super().__init__()
        width, paths, stride = sizes.widths[index], sizes.paths[index], 2 if index else 1
        self.parallel, self.summed = parallel, summed
        self.embeddings = nn.ModuleList()
        for path in range(paths):
            kernel, step = (3 + 2 * path, stride) if parallel else (3, 1 if path else stride)
            spatial = nn.Conv2d(width, width, kernel, step, kernel // 2, groups=width, bias=False)
            nn.init.normal_(spatial.weight, std=math.sqrt(2 / (kernel**2 * width)))
            self.embeddings.append(nn.Sequential(spatial, ConvNorm(width, width, norm_cfg)))

        self.position = _depthwise(paths * width, 3)
        self.relative_position = nn.ModuleList(
            _depthwise(paths * heads * width // HEADS, window) for window, heads in HEADS_BY_WINDOW.items()
        )
        self.blocks = nn.ModuleList(Block(paths, width, sizes.mlp_ratio * width, rate) for rate in drop_paths)

        self.local = None
        if local_branch:
            branch = nn.Sequential(
                ConvNorm(width, width, norm_cfg),
                ConvNorm(width, width, norm_cfg, kernel=3, groups=width),
                ConvNorm(width, width, norm_cfg, linear=True),
            )
            self.local = Residual("conv", nn.Identity(), branch)
        self.out_width = sizes.widths[min(index + 1, len(sizes.widths) - 1)]
        self.interaction = ConvNorm(width * (1 if summed else paths + local_branch), self.out_width, norm_cfg)

    def forward(self, x: Tensor, run: Callable[..., Tensor]) -> Tensor:
        """NCHW to NCHW. `run` calls a block."""
        patches: list[Tensor] = []
        for embedding in self.embeddings:
            patches.append(run(embedding, patches[-1] if patches and not self.parallel else x))
        parts = [] if self.local is None else [run(self.local, patches[0]).permute(0, 2, 3, 1).unsqueeze(3)]

        tokens = torch.stack([patch.permute(0, 2, 3, 1) for patch in patches], dim=3)
        position, relative = (self.position.weight, self.position.bias), self._relative_kernel()
        for block in self.blocks:
            tokens = run(block, tokens, position, relative)

        features = torch.cat([*parts, tokens], dim=3)
        features = features.sum(3) if self.summed else features.flatten(3)
        return run(self.interaction, features.permute(0, 3, 1, 2))

    def _relative_kernel(self) -> tuple[Tensor, Tensor]:
        """The position term's three convolutions as one, with the smaller kernels padded by zeros."""
        paths, side = len(self.embeddings), max(HEADS_BY_WINDOW)
        kernels, biases = [], []
        for conv in self.relative_position:
            kernel, bias = conv.parameters()
            kernels.append(F.pad(kernel, [(side - kernel.shape[-1]) // 2] * 4).reshape(paths, -1))
            biases.append(bias.view(paths, -1))
        return torch.cat(kernels, dim=1).view(-1, 1, side, side), torch.cat(biases, dim=1).flatten()


def _depthwise(width: int, kernel: int) -> nn.Conv2d:
    return nn.Conv2d(width, width, kernel, padding=kernel // 2, groups=width)


@MODELS.register_module()
class MPViT(Backbone):
    """See `Backbone` for the usual arguments. The last four are the paper's ablations.

    Args:
        paths: The number of paths in each stage, in place of the size's own.
        embedding: "series" chains 3x3 units; "parallel" gives each path one kernel of 3, 5, 7, ...
        interaction: "concat" or "sum", for joining the local branch and the paths.
        local_branch: Whether there is a convolutional branch beside the paths.
    """

    family = "mpvit"
    convert_weights = staticmethod(convert_mpvit)
    archs: ClassVar = {
        "tiny": Sizes((64, 96, 176, 216), (1, 2, 4, 1), mlp_ratio=2),
        "xsmall": Sizes((64, 128, 192, 256), (1, 2, 4, 1)),
        "small": Sizes((64, 128, 216, 288), (1, 3, 6, 3)),
        "base": Sizes((128, 224, 368, 480), (1, 3, 8, 3)),
    }
    imagenet: ClassVar = {
        "tiny": Weights("https://dl.dropbox.com/s/1cmquqyjmaeeg1n/mpvit_tiny.pth"),
        "xsmall": Weights("https://dl.dropbox.com/s/vvpq2m474g8tvyq/mpvit_xsmall.pth"),
        "small": Weights("https://dl.dropbox.com/s/y3dnmmy8h4npz7a/mpvit_small.pth"),
        "base": Weights("https://dl.dropbox.com/s/la8w31m0apj2830/mpvit_base.pth"),
    }

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "small",
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        paths: Sequence[int] | None = None,
        embedding: str = "series",
        interaction: str = "concat",
        local_branch: bool = True,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch) if paths is None else replace(self.sizes(arch), paths=paths)
        if len(sizes.paths) != len(sizes.widths) or min(sizes.paths) < 1:
            raise UserError(
                f"paths={sizes.paths} must give each of the {len(sizes.widths)} stages 1 or more."
            )
        if any(width % HEADS for width in sizes.widths):
            raise UserError(f"MPViT's widths {sizes.widths} must be multiples of its {HEADS} heads.")
        if embedding not in ("series", "parallel"):
            raise unknown_name("embedding", embedding, ("series", "parallel"))
        if interaction not in ("concat", "sum"):
            raise unknown_name("interaction", interaction, ("concat", "sum"))

        norm_cfg, first = norm_cfg or dict(type="BN"), sizes.widths[0]
        stem = nn.Sequential(
            ConvNorm(in_channels, first // 2, norm_cfg, kernel=3, stride=2),
            ConvNorm(first // 2, first, norm_cfg, kernel=3, stride=2),
        )
        stages = [
            Stage(sizes, index, rates, norm_cfg, embedding == "parallel", interaction == "sum", local_branch)
            for index, rates in enumerate(drop_path_rates(drop_path_rate, sizes.depths))
        ]
        channels = [stage.out_width for stage in stages]
        strides = [4 * 2**index for index in range(len(stages))]
        super().__init__(arch, channels, strides, **usual)
        self.stem, self.stages = stem, nn.ModuleList(stages)
        init_linears(self)
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        # Channels go last after the stem: on maps that large, a CPU's channels-last BatchNorm loses digits.
        x = self.run(self.stem, images).contiguous(memory_format=torch.channels_last)
        for stage in self.stages:
            x = stage(x, self.run)
            yield x

    def units(self) -> Iterator[Unit]:
        yield Unit("stem", self.stem)
        stage: Any
        for index, stage in enumerate(self.stages):
            kind = "downsampling" if index else "embedding"
            entry = Unit(kind, stage.blocks[0], channels_last, at_input=True)
            for unit in (entry, *residual_units(stage.blocks, channels_last)):
                yield from (replace(unit, path=path) for path in range(len(stage.embeddings)))
            if stage.local is not None:
                yield from residual_units(stage.local)
            yield Unit("conv", stage.interaction)
