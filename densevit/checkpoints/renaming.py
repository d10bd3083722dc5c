"""Renaming by pattern, which is most of any converter."""

import re
from collections.abc import Callable, Sequence

import torch

from densevit.checkpoints.reading import State

Rule = tuple[str, str | Callable[[re.Match[str]], str] | None]

# What ViT and Swin share in transformers' and OpenMMLab's layouts, to timm's names. transformers' files and
# its models in memory differ.
TO_TIMM: list[Rule] = [
    (r"^(embeddings\.patch_embeddings|patch_embed)\.projection\.", "patch_embed.proj."),
    (r"^layernorm\.", "norm."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.(?:self\.|attention\.)?([qkv])(?:uery|ey|alue|_proj)\.", r".attn.\1."),
    (r"\.attention\.(output\.dense|o_proj)\.", ".attn.proj."),
    (r"\.(intermediate\.dense|ffn\.layers\.0\.0)\.", ".mlp.fc1."),
    (r"\.(output\.dense|ffn\.layers\.1)\.", ".mlp.fc2."),
]


def rename(state: State, rules: Sequence[Rule]) -> State:
    """Applies each (pattern, replacement) to every key, in order. A replacement of None drops the key."""
    for pattern, replacement in rules:
        compiled = re.compile(pattern)
        if replacement is None:
            state = {key: value for key, value in state.items() if not compiled.search(key)}
        else:
            state = {compiled.sub(replacement, key): value for key, value in state.items()}
    return state


def join_qkv(state: State) -> State:
    """Joins the three projections of each attention branch that has them apart."""
    state = dict(state)
    for key in [key for key in state if ".branch.q." in key]:
        parts = [key.replace(".q.", f".{name}.") for name in "qkv"]
        if all(part in state for part in parts):
            state[key.replace(".q.", ".qkv.")] = torch.cat([state.pop(part) for part in parts])
    return state


def split_in_proj(state: State, prefix: str) -> State:
    """Parts the joint projection of each nn.MultiheadAttention under `prefix` into q, k and v."""
    state = dict(state)
    for key in [key for key in state if key.startswith(prefix) and ".in_proj_" in key]:
        parts = zip("qkv", state.pop(key).chunk(3), strict=True)
        state |= {key.replace(".in_proj_", f".{name}."): part for name, part in parts}
    return state
