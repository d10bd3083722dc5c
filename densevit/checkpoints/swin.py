"""Swin's weights in the official, timm, transformers and OpenMMLab layouts."""

import re

import torch

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import TO_TIMM, Rule, join_qkv, rename

# These two give the official names.
_TRANSFORMERS: list[Rule] = [
    (r"^swin\.(?=embeddings|encoder|layernorm)", ""),
    *TO_TIMM,
    (r"^embeddings\.norm\.", "patch_embed.norm."),
    (r"^embeddings\.position_embeddings$", "absolute_pos_embed"),
    (r"^encoder\.layers\.", "layers."),
    (r"^hidden_states_norms\.stage(\d)\.", lambda match: f"norm{int(match[1]) - 1}."),
    (r"\.attention\.(?:self|relative_position_bias)\.", ".attn."),
]
_OPENMMLAB: list[Rule] = [
    (r"^stages\.(?=\d\.downsample)", "layers."),
    (r"\.attn\.w_msa\.", ".attn."),
]
_OPENMMLAB_MERGE = r"stages\.\d\.downsample\.(norm|reduction)\."
_OFFICIAL: list[Rule] = [
    (r"relative_position_index$|attn_mask$", None),
    (r"^patch_embed\.", "stem."),
    (r"^absolute_pos_embed$", "pos_embed"),
    (r"^norm(\d)\.", r"out_norms.\1."),
    (r"^layers[._](\d)\.", r"stages.\1."),
    (r"\.norm1\.", ".attention.branch.norm."),
    (r"\.attn\.relative_position_bias_table$", ".attention.branch.relative_bias"),
    (r"\.attn\.", ".attention.branch."),
    (r"\.norm2\.", ".mlp.branch.norm."),
    (r"\.mlp\.(fc\d)\.", r".mlp.branch.\1."),
]


def convert(state: State) -> State:
    """Our layout, from any of the four."""
    merges = [key for key in state if re.match(_OPENMMLAB_MERGE, key) and state[key].shape[-1] % 4 == 0]
    state = state | {key: _official_cell_order(state[key]) for key in merges}
    state = join_qkv(rename(state, _TRANSFORMERS + _OPENMMLAB + _OFFICIAL))
    # We merge patches at the start of a stage, like timm; the others do at the end of the one before.
    step = int(any(key.startswith("stages.0.downsample.") for key in state))
    return rename(
        state, [(r"^stages\.(\d)\.downsample\.", lambda match: f"stages.{int(match[1]) + step}.merge.")]
    )


def _official_cell_order(tensor: torch.Tensor) -> torch.Tensor:
    """OpenMMLab orders a merged cell by (channel, row, column), the others by (column, row, channel)."""
    return tensor.unflatten(-1, (-1, 2, 2)).transpose(-1, -3).flatten(-3)
