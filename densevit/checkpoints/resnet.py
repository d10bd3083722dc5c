"""Bottleneck ResNet weights from the layouts of torchvision, timm, OpenMMLab and transformers."""

import re

import torch

from densevit.checkpoints.reading import State
from densevit.checkpoints.renaming import Rule, rename

_RULES: list[Rule] = [
    # torchvision, timm and OpenMMLab
    (r"^(conv1|bn1)\.", r"stem.\1."),
    (r"^layer(\d)\.", lambda match: f"stages.{int(match[1]) - 1}."),
    (r"\.downsample\.", ".shortcut."),
    # transformers
    (r"^embedder\.embedder\.", "stem.layer.0."),
    (r"^encoder\.(stages\.\d+)\.layers\.", r"\1."),
    (r"\.layer\.(\d)\.convolution\.", lambda match: f".conv{int(match[1]) + 1}."),
    (r"\.layer\.(\d)\.normalization\.", lambda match: f".bn{int(match[1]) + 1}."),
    (r"\.shortcut\.convolution\.", ".shortcut.0."),
    (r"\.shortcut\.normalization\.", ".shortcut.1."),
    # FrozenResNet in checkpoints of format 1
    (r"^stem\.(weight|scale|shift)$", r"stem.conv1.\1"),
    (r"\.shortcut\.(weight|scale|shift)$", r".shortcut.0.\1"),
    # all of them
    (r"^(stages\.\d+\.\d+)\.((conv|bn)\d)\.", r"\1.branch.\2."),
]


def convert_resnet(state: State) -> State:
    return rename(state, _RULES)


def fold_norms(state: State, eps: float = 1e-5) -> State:
    """In our layout, turns each BatchNorm's four tensors into its convolution's scale and shift."""
    state = rename(state, [(r"num_batches_tracked$", None)])
    for norm in [key.removesuffix(".running_var") for key in state if key.endswith(".running_var")]:
        keys = [f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var")]
        if all(key in state for key in keys):
            dtype = torch.promote_types(state[keys[0]].dtype, torch.float32)
            weight, bias, mean, variance = (state.pop(key).to(dtype) for key in keys)
            conv = re.sub(r"bn(\d)$", r"conv\1", norm).replace("shortcut.1", "shortcut.0")
            scale = weight * (variance + eps).rsqrt()
            state[f"{conv}.scale"], state[f"{conv}.shift"] = scale.view(-1, 1, 1, 1), bias - mean * scale
    return state
