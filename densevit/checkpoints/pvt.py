"""Weights of PVT, PVTv2 and Twins-PCPVT in the official, timm and OpenMMLab layouts."""

import re
from collections.abc import Callable

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename


def _from_one(name: str) -> Callable[[re.Match[str]], str]:
    """The official PVT counts its stages from 1."""
    return lambda match: f"stages.{int(match[1]) - 1}.{name}"


_OFFICIAL: list[Rule] = [
    (r"^patch_embed(\d)\.", _from_one("embed.")),
    (r"^pos_embed(\d)$", _from_one("pos_embed")),
    (r"^block(\d)\.", _from_one("blocks.")),
    (r"^norm(\d)\.", _from_one("norm.")),
    (r"\.dwconv\.dwconv\.", ".dwconv."),
]
_TIMM: list[Rule] = [
    (r"^patch_embed\.", "stages.0.embed."),
    (r"^stages_(\d)\.", r"stages.\1."),
    (r"^(stages\.\d)\.downsample\.", r"\1.embed."),
]
_TWINS: list[Rule] = [  # official, timm and mmseg
    (r"^patch_embeds\.(\d)\.", r"stages.\1.embed."),
    (r"^(?:blocks|layers)\.(\d)\.(?=\d+\.(?:norm\d|attn|mlp|ffn)\.)", r"stages.\1.blocks."),
    (r"^(?:pos_block|position_encodings)\.(\d)\.proj\.(?:0\.)?", r"stages.\1.peg.proj."),
]
_OPENMMLAB: list[Rule] = [
    (r"^layers\.(\d)\.0\.", r"stages.\1.embed."),
    (r"^layers\.(\d)\.1\.0\.pos_embed$", r"stages.\1.pos_embed"),
    (r"^layers\.(\d)\.2\.", r"stages.\1.norm."),
    (r"\.projection\.", ".proj."),
    (r"\.attn\.attn\.out_proj\.", ".attn.proj."),
    (r"\.ffn\.layers\.0\.(?:0\.)?", ".mlp.fc1."),
    (r"\.ffn\.layers\.[34]\.", ".mlp.fc2."),
]
_BLOCK: list[Rule] = [
    (r"\.norm1\.", ".attention.norm."),
    (r"\.attn\.sr\.", ".attention.branch.reduce.proj."),
    (r"\.attn\.norm\.", ".attention.branch.reduce.norm."),
    (r"\.attn\.(q|kv|proj)\.", r".attention.branch.\1."),
    (r"\.norm2\.", ".mlp.norm."),
    (r"\.mlp\.(fc\d|dwconv)\.", r".mlp.branch.\1."),
]


def convert(state: State) -> State:
    """Our layout, from any of the others."""
    # mmdet lists a stage's position table as its first block; mmseg's MLP has no convolution between.
    first = int("layers.0.1.0.pos_embed" in state)
    second_layer = ".mlp.fc2." if any(".ffn.layers.0.0." in key for key in state) else ".mlp.dwconv."
    by_content: list[Rule] = [
        (r"^layers\.(\d)\.1\.(\d+)\.", lambda match: f"stages.{match[1]}.blocks.{int(match[2]) - first}."),
        (r"\.ffn\.layers\.1\.", second_layer),
    ]
    state = rename(state, _OFFICIAL + _TIMM + _TWINS + _OPENMMLAB + by_content + _BLOCK)

    for key, value in list(state.items()):
        if ".attn.attn.in_proj_" in key:
            query = key.replace(".attn.attn.in_proj_", ".attention.branch.q.")
            state[query], state[query.replace(".q.", ".kv.")] = state.pop(key).tensor_split([len(value) // 3])
        elif ".mlp.branch.fc" in key and value.ndim == 4:  # mmdet uses 1 x 1 convolutions
            state[key] = value.flatten(1)
        elif re.fullmatch(r"stages\.\d\.pos_embed", key) and value.shape[1:2] == (7 * 7 + 1,):
            state["cls_pos_embed"], state[key] = value.tensor_split([1], 1)
    return state
