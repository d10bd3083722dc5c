"""ViT, DeiT, DINOv2 and MLP-Mixer weights of timm (and the official DeiT), transformers and OpenMMLab."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.checkpoints.filling import under
from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import TO_TIMM, Rule, join_qkv, rename
from densevit.errors import UserError
from densevit.layers.positions import resize_table

# With TO_TIMM, these two give timm's names.
_TRANSFORMERS: list[Rule] = [
    (r"^embeddings\.position_embeddings$", "pos_embed"),
    (r"^embeddings\.cls_token$", "cls_token"),
    (r"^embeddings\.register_tokens$", "register_tokens"),
    (r"^embeddings\.distillation_token$", "dist_token"),
    (r"^(encoder\.layer|layers)\.", "blocks."),
]
_OPENMMLAB: list[Rule] = [
    (r"^ln1\.", "norm."),
    (r"\.ln([12])\.", r".norm\1."),
    (r"\.attn\.attn\.in_proj_", ".attn.qkv."),
    (r"\.attn\.attn\.out_proj\.", ".attn.proj."),
]
_TIMM: list[Rule] = [
    (r"^(patch_embed|stem)\.proj\.", "patch_embed."),
    (r"^norm\.", "out_norms.3."),
    (r"^(blocks\.\d+)\.norm2\.", r"\1.mlp.norm."),
    (r"^(blocks\.\d+)\.mlp(_channels)?\.fc", r"\1.mlp.branch.fc"),
]


def convert_vit(state: State, grid: tuple[int, int], norm_after_mean: bool, registers: bool) -> State:
    """A square position table of another size is resized to `grid`."""
    own: list[Rule] = [
        (r"^(blocks\.\d+)\.norm1\.", r"\1.attention.norm."),
        (r"^(blocks\.\d+)\.attn\.", r"\1.attention.branch."),
    ]
    if norm_after_mean:
        own.append((r"^fc_norm\.", "out_norms.3."))
    if (weight := state.get("patch_embed.projection.weight")) is not None:  # mmseg's has no bias by default
        state = {"patch_embed.projection.bias": weight.new_zeros(len(weight))} | state
    state = join_qkv(rename(state, [*TO_TIMM, *_TRANSFORMERS, *_OPENMMLAB, *_TIMM, *own]))
    if "reg_token" in state:  # timm has added the class token's position to it, and dropped that row
        state["register_tokens"] = state.pop("reg_token")
        if "cls_token" in state and "pos_embed" in state:
            state["pos_embed"] = F.pad(state["pos_embed"], (0, 0, 1, 0))
    if "register_tokens" in state and not registers:
        raise UserError(
            "These weights were learnt with register tokens, which this backbone lacks. "
            "Choose an arch that ends in _registers, such as dinov2_small_registers."
        )
    if "dist_token" in state and "cls_token" in state:
        state["cls_token"] = torch.cat([state["cls_token"], state.pop("dist_token")], 1)
    if "pos_embed" in state and state["pos_embed"].ndim == 3:
        extra = state["cls_token"].shape[1] if "cls_token" in state else 0
        state["pos_embed"] = _resize(state["pos_embed"], extra, grid, antialias=registers)
    return state


def convert_dinov2(state: State, normed_stages: Sequence[str]) -> State:
    """What DINOv2 adds to ViT, in the layouts of its authors, timm and transformers."""
    state = rename(
        state,
        [
            (r"\.(layer_scale1\.lambda1|ls1\.gamma)$", ".attention.scale"),
            (r"\.(layer_scale2\.lambda1|ls2\.gamma)$", ".mlp.scale"),
            (r"^layernorm\.", "norm."),
        ],
    )
    final = under(state, "norm.")
    return state | {f"out_norms.{stage}.{key}": final[key] for stage in normed_stages for key in final}


def convert_mixer(state: State) -> State:
    own: list[Rule] = [
        (r"^(blocks\.\d+)\.norm1\.", r"\1.tokens.norm."),
        (r"^(blocks\.\d+)\.mlp_tokens\.", r"\1.tokens.branch."),
    ]
    return rename(state, [*_TIMM, *own])


def _resize(table: Tensor, extra: int, grid: tuple[int, int], antialias: bool) -> Tensor:
    patches = table.shape[1] - extra
    side = math.isqrt(patches)
    if patches == math.prod(grid) or side**2 != patches:
        return table
    return torch.cat([table[:, :extra], resize_table(table[:, extra:], (side, side), grid, antialias)], 1)
