"""ViT (arXiv 2010.11929), and its settings DeiT (2012.12877), CPVT (2102.10882) and DINOv2 (2304.07193)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from densevit.checkpoints.reading import State
from densevit.checkpoints.vit import convert_dinov2, convert_vit
from densevit.errors import UserError, unknown_name
from densevit.layers.mlp import MLP, init_linears
from densevit.layers.norms import layer_norm_eps
from densevit.layers.peg import PEG
from densevit.layers.positions import learned_table, resize_table, sincos
from densevit.layers.residual import TransformerBlock, drop_path_rates
from densevit.layers.token_attention import Attention, Grid, LocalAttention, RelativeAttention
from densevit.layers.units import Unit, entry_unit, patch_tokens, residual_units
from densevit.models.backbones.base import Weights
from densevit.models.backbones.single_stride import HALF, STAGES, SingleStride
from densevit.ops import backend
from densevit.registry import MODELS

POSITIONS = ("none", "learned", "sincos", "relative", "conditional")
POOLS = ("token", "mean", "mean_then_norm")
PEG_PADDINGS = ("zeros", "circular", "replicate")


@dataclass(frozen=True)
class Sizes:
    width: int
    depth: int
    heads: int
    patch: int = 16
    mlp_ratio: int = 4
    distillation_token: bool = False
    registers: int = 0  # tokens with no position, which nothing reads (arXiv 2309.16588)


SIZES = {"tiny": Sizes(192, 12, 3), "small": Sizes(384, 12, 6), "base": Sizes(768, 12, 12)}
DINOV2_SIZES = {
    "small": Sizes(384, 12, 6, patch=14),
    "base": Sizes(768, 12, 12, patch=14),
    "large": Sizes(1024, 24, 16, patch=14),
}


@MODELS.register_module()
class ViT(SingleStride):
    """See `Backbone` and `SingleStride` for the usual arguments.

    Args:
        pool: A classifier reads the class "token", the "mean" of the normalised patches, or their
            "mean_then_norm". The last two have no class token.
        distillation_token: Adds DeiT's second token.
        position: "none"; "learned" (the default), a table that is resized for other inputs; "sincos";
            "relative"; or "conditional", which is PEGs.
        relative_values: Whether relative positions are added to the values as well as the keys.
        peg_positions: The blocks that PEGs follow; -1 is before the first. They combine with any `position`.
        peg_count, peg_kernel, peg_padding, peg_frozen: PEGs at each position, and their kind.
        window: Attends only to the odd window around each patch. It needs a mean `pool`.
        window_masked: Leaves out places beyond the border. Otherwise their keys and values are zero.
        dropout: After the positions, and after every Linear but that of q, k and v.
    """

    family = "vit"
    archs: ClassVar = SIZES | {
        "base32": Sizes(768, 12, 12, patch=32),
        "large": Sizes(1024, 24, 16),
        "huge": Sizes(1280, 32, 16, patch=14),
    }
    imagenet: ClassVar = {
        "tiny": Weights("hf:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", HALF, HALF),
        "small": Weights("hf:timm/vit_small_patch16_224.augreg_in21k_ft_in1k", HALF, HALF),
        "base": Weights("hf:google/vit-base-patch16-224", HALF, HALF),
        "base32": Weights("hf:timm/vit_base_patch32_224.augreg_in21k_ft_in1k", HALF, HALF),
        "large": Weights("hf:timm/vit_large_patch16_224.augreg_in21k_ft_in1k", HALF, HALF),
    }
    default_position: ClassVar = "learned"
    default_pegs: ClassVar = 1  # with conditional positions, PEGs follow this many blocks
    default_image_size: ClassVar = 224
    default_output_norm: ClassVar = False
    layer_scale: ClassVar = False

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "small",
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        image_size: int | Sequence[int] | None = None,
        output_norm: bool | None = None,
        classify: bool = False,
        pool: str = "token",
        distillation_token: bool = False,
        position: str | None = None,
        relative_values: bool = True,
        peg_positions: Sequence[int] | None = None,
        peg_count: int = 1,
        peg_kernel: int = 3,
        peg_padding: str = "zeros",
        peg_frozen: bool = False,
        window: int | None = None,
        window_masked: bool = False,
        qkv_bias: bool = True,
        dropout: float = 0.0,
        in_channels: int = 3,
        stride: int | None = None,
        **usual: Any,
    ) -> None:
        sizes, eps = self.sizes(arch), layer_norm_eps(norm_cfg, 1e-6)
        image_size = image_size or self.default_image_size * (stride or sizes.patch) // sizes.patch
        output_norm = self.default_output_norm if output_norm is None else output_norm
        super().__init__(arch, image_size, output_norm, classify, eps, in_channels, stride, **usual)
        self.pool, self.position = pool, position or self.default_position
        self.pooled_count = 2 if distillation_token or sizes.distillation_token else 1
        self.extra_tokens = self.pooled_count - (pool != "token")
        self.registers = sizes.registers
        if peg_positions is None:
            peg_positions = (
                range(min(self.default_pegs, sizes.depth)) if self.position == "conditional" else ()
            )
        self._check(sizes, window, peg_positions, peg_kernel, peg_padding)
        width = sizes.width

        def new_attention() -> Attention:
            common = (width, sizes.heads, qkv_bias, dropout)
            if window is not None:
                return LocalAttention(*common, window, window_masked)
            return (
                RelativeAttention(*common, relative_values) if position == "relative" else Attention(*common)
            )

        self.cls_token = learned_table(self.extra_tokens, width) if self.extra_tokens else None
        self.register_tokens = learned_table(self.registers, width) if self.registers else None
        rows = self.extra_tokens + self.grid[0] * self.grid[1]
        self.pos_embed = learned_table(rows, width) if self.position == "learned" else None
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()
        self.blocks = nn.ModuleList(
            TransformerBlock(
                width,
                new_attention(),
                MLP(width, sizes.mlp_ratio * width, dropout),
                rate,
                eps,
                self.layer_scale,
            )
            for rate in drop_path_rates(drop_path_rate, [sizes.depth])[0]
        )
        self.pegs = nn.ModuleDict(
            {
                str(index): nn.Sequential(*(PEG(width, peg_kernel, peg_padding) for _ in range(peg_count)))
                for index in peg_positions
            }
        ).requires_grad_(not peg_frozen)
        init_linears(self)
        self.freeze()

    def stage_tokens(self, patches: Tensor) -> Iterator[Tensor]:
        grid = (patches.shape[1], patches.shape[2])
        x = self._follow(-1, self.dropout(self._sequence(patches)), grid)
        for blocks in self.stage_blocks:
            for index in blocks:
                x = self._follow(index, self.run(self.blocks[index], x, grid), grid)
            yield x

    def pooled(self, images: Tensor) -> tuple[Tensor, ...]:
        if not self.classify:
            return super().pooled(images)
        x, norm = self.last_tokens(images), self.out_norms[str(STAGES - 1)]
        tokens, patches = x[:, : self.extra_tokens], x[:, self.extra_tokens + self.registers :]
        if self.pool == "token":
            return norm(tokens).unbind(1)
        mean = norm(patches).mean(1) if self.pool == "mean" else norm(patches.mean(1))
        return mean, *norm(tokens).unbind(1)

    def units(self) -> Iterator[Unit]:
        table = None
        if self.position == "sincos":
            table = sincos(torch.empty(1, *self.grid, self.out_channels[0]))
        elif self.pos_embed is not None:
            table = self.pos_embed[0, self.extra_tokens :].unflatten(0, self.grid)
        local = any(isinstance(module, LocalAttention) for module in self.modules())
        yield entry_unit(0, self.blocks[0], patch_tokens(self.patch), table)
        yield from residual_units(self.blocks, patch_tokens(self.patch), None if local else "grid")

    def stage_parts(self) -> list[list[Any]]:
        parts = super().stage_parts()
        parts[0] += [self.cls_token, self.register_tokens, self.pos_embed, self.dropout]
        for group, blocks in zip(parts, [[-1], *self.stage_blocks], strict=True):
            group += [self.pegs[str(index)] for index in blocks if str(index) in self.pegs]
        return parts

    def convert_weights(self, state: State) -> State:
        return convert_vit(state, self.grid, self.pool == "mean_then_norm", bool(self.registers))

    def _sequence(self, patches: Tensor) -> Tensor:
        """The extra tokens, the registers and then the patches, with their absolute positions."""
        tokens: Tensor | None = self.cls_token
        x, grid = patches.flatten(1, 2), (patches.shape[1], patches.shape[2])
        if self.position == "sincos":
            x = x + sincos(patches).flatten(0, 1)
        elif self.pos_embed is not None:
            table = self.pos_embed[:, self.extra_tokens :]
            # An exported model serves any size, and so does one compiled for free sizes.
            fits = not (backend.is_plain() or torch.jit.is_tracing()) and all(
                statically_known_true(new == old) for new, old in zip(grid, self.grid, strict=True)
            )
            # DINOv2's authors antialias the table only in their models with registers.
            x = x + (table if fits else resize_table(table, self.grid, grid, bool(self.registers)))
            if tokens is not None:
                tokens = tokens + self.pos_embed[:, : self.extra_tokens]
        before = [
            part.expand(x.shape[0], -1, -1) for part in (tokens, self.register_tokens) if part is not None
        ]
        return torch.cat([*before, x], 1) if before else x

    def _follow(self, block: int, x: Tensor, grid: Grid) -> Tensor:
        """Applies the PEGs that follow a block. The extra tokens pass by."""
        if str(block) not in self.pegs:
            return x
        first = self.extra_tokens + self.registers
        patches = self.pegs[str(block)](x[:, first:].unflatten(1, grid)).flatten(1, 2)
        return torch.cat([x[:, :first], patches], 1)

    def _check(
        self, sizes: Sizes, window: int | None, pegs: Sequence[int], kernel: int, padding: str
    ) -> None:
        for kind, name, names in [
            ("position", self.position, POSITIONS),
            ("pool", self.pool, POOLS),
            ("peg_padding", padding, PEG_PADDINGS),
        ]:
            if name not in names:
                raise unknown_name(kind, name, names)
        multiple = {"relative": 2 * sizes.heads, "sincos": 4}.get(self.position, 1)
        if sizes.width % sizes.heads or sizes.width % multiple:
            raise UserError(f"width={sizes.width} must be a multiple of {sizes.heads} and of {multiple}.")
        if not all(-1 <= index < sizes.depth for index in pegs):
            raise UserError(f"peg_positions={pegs} must be from -1 to {sizes.depth - 1}.")
        if any(side is not None and (side < 1 or side % 2 == 0) for side in (window, kernel)):
            raise UserError(f"window={window} and peg_kernel={kernel} must be odd and positive.")
        if window is not None and (self.extra_tokens or self.registers or self.position == "relative"):
            raise UserError(
                "Local attention has no place for a class, distillation or register token, nor for "
                "relative positions. Use pool='mean' and another position."
            )


@MODELS.register_module()
class DeiT(ViT):
    """ViT with DeiT's weights, which expect ImageNet's mean and deviation."""

    family = "deit"
    archs: ClassVar = SIZES | {
        f"{name}_distilled": replace(sizes, distillation_token=True) for name, sizes in SIZES.items()
    }
    imagenet: ClassVar = {name: Weights(f"hf:timm/deit_{name}_patch16_224.fb_in1k") for name in archs}


@MODELS.register_module()
class CPVT(ViT):
    """ViT with no table, and a PEG after each of the first five blocks. No weights were published."""

    family = "cpvt"
    archs: ClassVar = SIZES
    imagenet: ClassVar = {}
    default_position: ClassVar = "conditional"
    default_pegs: ClassVar = 5


@MODELS.register_module()
class DINOv2(ViT):
    """ViT with LayerScale. As in transformers' `Dinov2Backbone`, every output takes the final norm, and
    pixels beyond the last whole patch are dropped, unless `stride` is set. Its published weights were learnt
    without labels.
    """

    family = "dinov2"
    archs: ClassVar = DINOV2_SIZES | {
        f"{name}_registers": replace(sizes, registers=4) for name, sizes in DINOV2_SIZES.items()
    }
    imagenet: ClassVar = {name: Weights(f"hf:facebook/dinov2-{name}") for name in DINOV2_SIZES} | {
        f"{name}_registers": Weights(f"hf:facebook/dinov2-with-registers-{name}") for name in DINOV2_SIZES
    }
    default_image_size: ClassVar = 518
    default_output_norm: ClassVar = True
    layer_scale: ClassVar = True
    pads = False

    def convert_weights(self, state: State) -> State:
        return super().convert_weights(convert_dinov2(state, list(self.out_norms)))
