"""Swin Transformer (arXiv 2103.14030).

Where the window does not divide a map, we follow the official detection code and mmdet: pad, then roll.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from densevit.checkpoints import swin as layouts
from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import rename
from densevit.errors import UserError
from densevit.layers.linear import Linear
from densevit.layers.mlp import NormedMLP, init_linears
from densevit.layers.norms import layer_norm_eps
from densevit.layers.patches import PatchEmbedding, add_table, pad_to_multiple
from densevit.layers.positions import learned_table
from densevit.layers.recompute import recompute
from densevit.layers.residual import TransformerBlock, drop_path_rates
from densevit.layers.units import Unit, channels_last, entry_unit, residual_units, square_table
from densevit.models.backbones.base import Backbone, Weights
from densevit.ops.window_attention import window_attention
from densevit.registry import MODELS


@dataclass(frozen=True)
class Sizes:
    width: int
    depths: Sequence[int]
    heads: Sequence[int]


class WindowAttention(nn.Module):
    """LayerNorm, then attention in windows with a learned bias for each offset; B x H x W x C."""

    offsets: Tensor

    def __init__(self, width: int, heads: int, window: int, shift: int, shrink: bool, eps: float) -> None:
        super().__init__()
        self.window, self.shift, self.shrink = window, shift, shrink
        self.norm = nn.LayerNorm(width, eps)
        self.qkv = Linear(width, 3 * width)
        self.proj = Linear(width, width)
        self.relative_bias = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))
        steps = torch.arange(window)[:, None] - torch.arange(window) + window - 1
        # The table's row for (query y, query x, key y, key x).
        offsets = steps[:, None, :, None] * (2 * window - 1) + steps[None, :, None, :]
        self.register_buffer("offsets", offsets, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        window, shift = self.window, self.shift
        if self.shrink and min(x.shape[1], x.shape[2]) <= window:
            window, shift = min(x.shape[1], x.shape[2]), 0
        rows = self.offsets[:window, :window, :window, :window].flatten()
        bias = self.relative_bias.T.index_select(1, rows).unflatten(1, (window * window, -1))
        qkv = recompute(lambda x: self.qkv(self.norm(x)), x, cheap=True)
        # The paper pads with zeros before the projection, which makes each padding token its bias.
        return self.proj(window_attention(qkv, self.qkv.bias, bias, window, shift))


class Block(TransformerBlock):
    """Its branches hold their own norms, so that normalised tokens need not be kept for the backward pass."""

    def __init__(self, width: int, attention: WindowAttention, drop_path: float, eps: float) -> None:
        mlp = NormedMLP(nn.LayerNorm(width, eps), Linear(width, 4 * width), Linear(4 * width, width))
        super().__init__(width, attention, mlp, drop_path)
        self.attention.norm, self.mlp.norm = nn.Identity(), nn.Identity()


class PatchMerging(nn.Module):
    """B x H x W x C to B x H/2 x W/2 x 2C."""

    compiled_methods = ("forward",)

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width, eps)
        self.reduction = Linear(4 * width, 2 * width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return recompute(self._merge, x, cheap=True)

    def _merge(self, x: Tensor) -> Tensor:
        cells = pad_to_multiple(x, 2).unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        # Checkpoints order a cell's channels by column, then row.
        return self.reduction(self.norm(cells.permute(0, 1, 3, 4, 2, 5).flatten(3)))


class Stage(nn.Module):
    def __init__(self, merge: nn.Module, blocks: Sequence[Block]) -> None:
        super().__init__()
        self.merge = merge
        self.blocks = nn.ModuleList(blocks)


@MODELS.register_module()
class SwinTransformer(Backbone):
    """Four stages of window attention, at strides 4 to 32. See `Backbone` for the shared arguments.

    Args:
        window_size: 7 for weights trained at 224 pixels, 12 for those at 384, which "imagenet" has for
            base and large. Those of large were pre-trained on ImageNet-22K.
        absolute_position: Adds a learned table to the patches, resized bicubically from 56 x 56.
        classify: Behaves as the ImageNet model. On a map no larger than a window, the window shrinks to
            the shorter side and does not shift; and the last output goes through the classifier's norm.
    """

    family = "swin"
    archs: ClassVar = {
        "tiny": Sizes(96, (2, 2, 6, 2), (3, 6, 12, 24)),
        "small": Sizes(96, (2, 2, 18, 2), (3, 6, 12, 24)),
        "base": Sizes(128, (2, 2, 18, 2), (4, 8, 16, 32)),
        "large": Sizes(192, (2, 2, 18, 2), (6, 12, 24, 48)),
    }
    imagenet: ClassVar = {
        "tiny": Weights("hf:timm/swin_tiny_patch4_window7_224.ms_in1k"),
        "small": Weights("hf:timm/swin_small_patch4_window7_224.ms_in1k"),
        "base": Weights("hf:timm/swin_base_patch4_window7_224.ms_in1k"),
        "large": Weights("hf:timm/swin_large_patch4_window7_224.ms_in22k_ft_in1k"),
    }
    classifier_options: ClassVar = dict(out_indices=(-1,), classify=True)

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "tiny",
        norm_cfg: Mapping[str, Any] | None = None,
        drop_path_rate: float = 0.0,
        window_size: int = 7,
        absolute_position: bool = False,
        classify: bool = False,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes, eps = self.sizes(arch), layer_norm_eps(norm_cfg, 1e-5)
        widths = [sizes.width * 2**stage for stage in range(len(sizes.depths))]
        strides = [4 * 2**stage for stage in range(len(widths))]
        super().__init__(arch, widths, strides, **usual)
        self.window_size = window_size
        self.stem = PatchEmbedding(in_channels, widths[0], 4, 4, eps, pad=True)
        self.pos_embed = learned_table(56 * 56, widths[0]) if absolute_position else None
        self.stages = nn.ModuleList()
        for stage, rates in enumerate(drop_path_rates(drop_path_rate, sizes.depths)):
            width, blocks = widths[stage], []
            for index, rate in enumerate(rates):
                shift = window_size // 2 if index % 2 else 0
                attention = WindowAttention(width, sizes.heads[stage], window_size, shift, classify, eps)
                blocks.append(Block(width, attention, rate, eps))
            self.stages.append(Stage(PatchMerging(width // 2, eps) if stage else nn.Identity(), blocks))
        normed = set(self.out_indices) - ({len(widths) - 1} if classify else set())
        self.out_norms = nn.ModuleDict({str(i): nn.LayerNorm(widths[i], eps) for i in sorted(normed)})
        self.norm = nn.LayerNorm(widths[-1], eps) if classify else None
        init_linears(self)
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        x = self.stem(images.permute(0, 2, 3, 1))
        if self.pos_embed is not None:
            x = add_table(x, self.pos_embed, "bicubic")
        for index, stage in enumerate(cast(list[Stage], self.stages)):
            x = stage.merge(x)
            for block in stage.blocks:
                x = self.run(block, x)
            norm = self._out_norm(index)
            yield (x if norm is None else norm(x)).permute(0, 3, 1, 2)

    def units(self) -> Iterator[Unit]:
        stage: Any
        for index, stage in enumerate(self.stages):
            yield entry_unit(
                index, stage.blocks[0], channels_last, None if index else square_table(self.pos_embed)
            )
            yield from residual_units(stage, channels_last, "window")

    def stage_parts(self) -> list[list[Any]]:
        *stages, last = self.stages
        return [[self.stem, self.pos_embed], *([stage] for stage in stages), [last, self.norm]]

    def convert_weights(self, state: State) -> State:
        state = layouts.convert(state)
        if self.pos_embed is None and "pos_embed" in state and "stages.1.merge.norm.weight" in state:
            raise UserError("These Swin weights have a position table. Set absolute_position=True.")
        if self.norm is not None and "norm.weight" not in state:  # mmpretrain's name for the final norm
            state = rename(state, [(rf"^out_norms\.{len(self.stages) - 1}\.", "norm.")])
        return state

    def may_stay_new(self, key: str) -> bool:
        return key.startswith("out_norms.")

    def published(self) -> Weights:
        if self.window_size == 7:
            return super().published()
        if self.window_size != 12 or self.arch not in ("base", "large"):
            raise UserError(
                "Swin's published weights have window_size=7, or 12 for base and large. "
                "Give --pretrained PATH, or train from scratch with --pretrained none."
            )
        return Weights(super().published().source.replace("window7_224", "window12_384"))

    def _out_norm(self, index: int) -> nn.Module | None:
        if str(index) in self.out_norms:
            return self.out_norms[str(index)]
        return self.norm if index == len(self.stages) - 1 else None
