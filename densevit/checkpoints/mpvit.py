"""The official MPViT layout, which stores each path apart, to ours, which stacks them."""

import re
from collections import defaultdict

import torch
from torch import Tensor

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename

_RULES: list[Rule] = [
    (r"MHCA_layers\.\d+\.(factoratt_crpe\.)?cr?pe\.", None),  # aliases of the path's own two convolutions
    (r"^patch_embed_stages\.(\d+)\.patch_embeds\.(\d+)\.patch_conv\.", r"stages.\1.embeddings.\2."),
    (r"(embeddings\.\d+)\.dwconv", r"\1.0"),
    (r"(embeddings\.\d+)\.pwconv", r"\1.1.conv"),
    (r"(embeddings\.\d+)\.bn", r"\1.1.bn"),
    (r"^mhca_stages\.", "stages."),
    (r"InvRes\.conv1", "local.branch.0"),
    (r"InvRes\.dwconv", "local.branch.1.conv"),
    (r"InvRes\.norm", "local.branch.1.bn"),
    (r"InvRes\.conv2", "local.branch.2"),
    (r"\.aggregate\.", ".interaction."),
    (r"\.cpe\.proj\.", ".position."),
    (r"\.crpe\.conv_list\.", ".relative_position."),
    (r"(MHCA_layers\.\d+)\.norm1", r"\1.attention.branch.norm"),
    (r"(MHCA_layers\.\d+)\.factoratt_crpe", r"\1.attention.branch"),
    (r"(MHCA_layers\.\d+)\.mlp\.fc", r"\1.mlp.branch.fc"),
    (r"(MHCA_layers\.\d+)\.norm2", r"\1.mlp.branch.norm"),
    (r"MHCA_layers", "blocks"),
]
_PATH = re.compile(r"mhca_blks\.(\d+)\.")


def convert_mpvit(state: State) -> State:
    converted: State = {}
    stacks: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for key, value in rename(state, _RULES).items():
        if path := _PATH.search(key):
            stacks[_PATH.sub("", key)][int(path[1])] = value
        else:
            converted[key] = value
    return converted | {key: torch.cat([paths[j] for j in sorted(paths)]) for key, paths in stacks.items()}
