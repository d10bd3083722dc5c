"""PVT (arXiv 2102.12122), PVTv2 (2106.13797) and Twins-PCPVT (2104.13840).

We follow the official code, whose LayerNorms have eps 1e-5 after a convolution and 1e-6 elsewhere, and
whose patch embeddings drop incomplete patches. `norm_cfg=dict(type='LN', eps=...)` sets one eps for all.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from densevit.checkpoints import pvt as layouts
from densevit.layers.mlp import init_linears
from densevit.layers.norms import layer_norm_eps
from densevit.layers.patches import PatchEmbedding, add_table
from densevit.layers.peg import PEG
from densevit.layers.positions import learned_table
from densevit.layers.reduced_attention import ConvMLP, ReducedAttention
from densevit.layers.residual import TransformerBlock, drop_path_rates
from densevit.layers.units import Unit, channels_last, entry_unit, patch_tokens, residual_units, square_table
from densevit.models.backbones.base import Backbone, Weights
from densevit.registry import MODELS

STRIDES = (4, 8, 16, 32)
REDUCTIONS = (8, 4, 2, 1)


@dataclass(frozen=True)
class Sizes:
    depths: Sequence[int]
    widths: Sequence[int] = (64, 128, 320, 512)
    heads: Sequence[int] = (1, 2, 5, 8)
    mlp_ratios: Sequence[int] = (8, 8, 4, 4)
    linear: bool = False  # keys and values from a 7 x 7 pooling, so that cost is linear in the pixels


class Stage(nn.Module):
    """An embedding and blocks, and whichever of a table, a PEG and a closing norm the family has."""

    def __init__(self, embed: PatchEmbedding, blocks: Sequence[TransformerBlock]) -> None:
        super().__init__()
        self.embed = embed
        self.pos_embed: nn.Parameter | None = None
        self.blocks = nn.ModuleList(blocks)
        self.peg: nn.Module = nn.Identity()
        self.norm: nn.Module = nn.Identity()


class PyramidTransformer(Backbone):
    """Four stages of attention to a shrunk map. See `Backbone` for the shared arguments.

    Args:
        classify: Adds what the ImageNet model has before its Linear.
        pad_patches: Completes the last patches with zeros, as mmseg's PCPVT does, instead of dropping them.
    """

    position: ClassVar[str]  # "table", "peg", or "overlap": by convolutions in the embeddings and MLPs
    classifier_options: ClassVar = dict(out_indices=(-1,), classify=True)
    convert_weights = staticmethod(layouts.convert)

    def __init__(
        self,
        arch: str | Mapping[str, Any],
        norm_cfg: Mapping[str, Any] | None = None,
        drop_path_rate: float = 0.0,
        classify: bool = False,
        pad_patches: bool = False,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch)
        super().__init__(arch, sizes.widths, STRIDES, **usual)
        eps, conv_eps = layer_norm_eps(norm_cfg, 1e-6), layer_norm_eps(norm_cfg, 1e-5)
        overlap = self.position == "overlap"
        self.stages = nn.ModuleList()
        for index, rates in enumerate(drop_path_rates(drop_path_rate, sizes.depths)):
            width, stride = sizes.widths[index], 2 if index else 4
            channels = sizes.widths[index - 1] if index else in_channels
            kernel = 2 * stride - 1 if overlap else stride
            blocks = [
                TransformerBlock(
                    width,
                    ReducedAttention(width, sizes.heads[index], REDUCTIONS[index], sizes.linear, conv_eps),
                    ConvMLP(width, sizes.mlp_ratios[index] * width, conv=overlap, relu=sizes.linear),
                    rate,
                    eps,
                )
                for rate in rates
            ]
            stage = Stage(PatchEmbedding(channels, width, kernel, stride, conv_eps, pad_patches), blocks)
            if overlap:
                stage.norm = nn.LayerNorm(width, eps)
            elif self.position == "peg":
                stage.peg = PEG(width)
            else:
                stage.pos_embed = learned_table((224 // STRIDES[index]) ** 2, width)
            self.stages.append(stage)
        self.norm = nn.LayerNorm(width, eps) if classify and not overlap else None
        has_token = classify and self.position == "table"
        self.cls_token = learned_table(1, width) if has_token else None
        self.cls_pos_embed = learned_table(1, width) if has_token else None
        init_linears(self)
        if self.position != "table":
            _init_convolutions(self)
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        x = images.permute(0, 2, 3, 1)
        for stage in cast(list[Stage], self.stages):
            x = stage.embed(x)
            if stage.pos_embed is not None:
                x = add_table(x, stage.pos_embed, "bilinear")
            last = stage is self.stages[-1]
            if last and self.cls_token is not None and self.cls_pos_embed is not None:
                # The last stage reduces nothing, so its grid can be a single row.
                token = (self.cls_token + self.cls_pos_embed).expand(x.shape[0], -1, -1)
                x = torch.cat([token, x.flatten(1, 2)], 1)[:, None]
            for index, block in enumerate(stage.blocks):
                x = self.run(block, x)
                if index == 0:
                    x = stage.peg(x)
            x = stage.norm(x)
            if last and self.norm is not None:
                x = self.norm(x if self.cls_token is None else x[:, :, :1])
            yield x.permute(0, 3, 1, 2)

    def units(self) -> Iterator[Unit]:
        stage: Any
        for index, stage in enumerate(self.stages):
            in_a_row = stage is self.stages[-1] and self.cls_token is not None
            view = patch_tokens(STRIDES[index]) if in_a_row else channels_last
            whole = isinstance(stage.blocks[0].attention.branch.reduce, nn.Identity)
            yield entry_unit(index, stage.blocks[0], view, square_table(stage.pos_embed))
            yield from residual_units(stage, view, "grid" if whole else None)

    def stage_parts(self) -> list[list[Any]]:
        stem = [self.stages[0].embed, self.stages[0].pos_embed]
        parts: list[list[Any]] = [stem, *([stage] for stage in self.stages)]
        parts[-1] += [self.norm, self.cls_token, self.cls_pos_embed]
        return parts


@MODELS.register_module()
class PVT(PyramidTransformer):
    """A learned position table in each stage. With `classify`, the last output is the class token, 1 x 1."""

    family, position = "pvt", "table"
    archs: ClassVar = {
        "tiny": Sizes((2, 2, 2, 2)),
        "small": Sizes((3, 4, 6, 3)),
        "medium": Sizes((3, 4, 18, 3)),
        "large": Sizes((3, 8, 27, 3)),
    }
    imagenet: ClassVar = {
        arch: Weights(f"https://github.com/whai362/PVT/releases/download/v2/pvt_{arch}.pth") for arch in archs
    }


@MODELS.register_module()
class PVTv2(PyramidTransformer):
    """Overlapping patches, a depthwise convolution in each MLP, and a norm after each stage."""

    family, position = "pvtv2", "overlap"
    archs: ClassVar = {
        "b0": Sizes((2, 2, 2, 2), widths=(32, 64, 160, 256)),
        "b1": Sizes((2, 2, 2, 2)),
        "b2": Sizes((3, 4, 6, 3)),
        "b2_linear": Sizes((3, 4, 6, 3), linear=True),
        "b3": Sizes((3, 4, 18, 3)),
        "b4": Sizes((3, 8, 27, 3)),
        "b5": Sizes((3, 6, 40, 3), mlp_ratios=(4, 4, 4, 4)),
    }
    imagenet: ClassVar = {
        arch: Weights(f"hf:timm/pvt_v2_{arch.replace('linear', 'li')}.in1k") for arch in archs
    }


@MODELS.register_module()
class PCPVT(PyramidTransformer):
    """A PEG after the first block of each stage."""

    family, position = "pcpvt", "peg"
    archs: ClassVar = {
        "small": Sizes((3, 4, 6, 3)),
        "base": Sizes((3, 4, 18, 3)),
        "large": Sizes((3, 8, 27, 3)),
    }
    imagenet: ClassVar = {arch: Weights(f"hf:timm/twins_pcpvt_{arch}.in1k") for arch in archs}


def _init_convolutions(model: nn.Module) -> None:
    for conv in model.modules():
        if isinstance(conv, nn.Conv2d) and conv.bias is not None:
            fan_out = math.prod(conv.kernel_size) * conv.out_channels // conv.groups
            nn.init.normal_(conv.weight, std=math.sqrt(2 / fan_out))
            nn.init.zeros_(conv.bias)
