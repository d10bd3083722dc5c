"""Seeded MPViT weights in the official layout, and what the authors' code computes from them.

mpvit_figures.npz holds their results in float64 without drop path, rounded to float32, at the places that
`thinned` keeps. Their own float32 run is within a relative error of 2e-5 of these.
"""

from pathlib import Path
from zlib import crc32

import numpy as np
import torch

FIGURES = Path(__file__).with_name("mpvit_figures.npz")
SIZES = {  # each stage's width and blocks, and the MLP's ratio
    "tiny": ((64, 96, 176, 216), (1, 2, 4, 1), 2),
    "xsmall": ((64, 128, 192, 256), (1, 2, 4, 1), 4),
    "small": ((64, 128, 216, 288), (1, 3, 6, 3), 4),
    "base": ((128, 224, 368, 480), (1, 3, 8, 3), 4),
}


def gaussian(name, *shape):
    return torch.tensor(np.random.RandomState(crc32(name.encode())).standard_normal(shape)).float()


def images():
    return gaussian("images", 2, 3, 67, 93)


def thinned(maps):
    return maps[:, ::26, ::2, ::2]


def error(actual, arch, name):
    expected = torch.from_numpy(np.load(FIGURES)[f"{arch}_{name}"])
    return ((actual - expected).norm() / expected.norm()).item()


def official_state(arch):
    """An ImageNet classifier. Each tensor is seeded by its key, so a misplaced one shows."""
    widths, depths, ratio = SIZES[arch]
    state = {}

    def layer(name, *shape, bias=True, gain=1.0):
        noise = gaussian(f"{name}.weight", *shape)
        state[f"{name}.weight"] = gain * noise / noise[0].numel() ** 0.5 if shape[1:] else (0.1 * noise).exp()
        if bias:
            state[f"{name}.bias"] = 0.1 * gaussian(f"{name}.bias", shape[0])

    def normed(name, *shape, conv="conv", norm="bn"):
        layer(f"{name}.{conv}", *shape, bias=False)
        layer(norm := f"{name}.{norm}", shape[0])
        state[f"{norm}.running_mean"] = 0.1 * gaussian(f"{norm}.running_mean", shape[0])
        state[f"{norm}.running_var"] = (0.1 * gaussian(f"{norm}.running_var", shape[0])).exp()
        state[f"{norm}.num_batches_tracked"] = torch.tensor(0)

    def path(name, width, depth):
        before = set(state)
        layer(f"{name}.cpe.proj", width, 1, 3, 3, gain=0.3)
        for index, (heads, window) in enumerate([(2, 3), (3, 5), (3, 7)]):
            layer(f"{name}.crpe.conv_list.{index}", heads * width // 8, 1, window, window)
        shared = {key.removeprefix(f"{name}."): state[key] for key in state if key not in before}
        for block in (f"{name}.MHCA_layers.{index}" for index in range(depth)):
            state.update({f"{block}.{key}": value for key, value in shared.items()})
            state.update({f"{block}.factoratt_crpe.{k}": v for k, v in shared.items() if "crpe" in k})
            layer(f"{block}.factoratt_crpe.qkv", 3 * width, width)
            layer(f"{block}.factoratt_crpe.proj", width, width)
            layer(f"{block}.mlp.fc1", ratio * width, width)
            layer(f"{block}.mlp.fc2", width, ratio * width)
            layer(f"{block}.norm1", width)
            layer(f"{block}.norm2", width)

    normed("stem.0", widths[0] // 2, 3, 3, 3)
    normed("stem.1", widths[0], widths[0] // 2, 3, 3)
    for index, (width, depth, paths) in enumerate(zip(widths, depths, (2, 3, 3, 3), strict=True)):
        stage = f"mhca_stages.{index}"
        for number in range(paths):
            embedding = f"patch_embed_stages.{index}.patch_embeds.{number}.patch_conv"
            layer(f"{embedding}.dwconv", width, 1, 3, 3, bias=False)
            normed(embedding, width, width, 1, 1, conv="pwconv")
            path(f"{stage}.mhca_blks.{number}", width, depth)
        normed(f"{stage}.InvRes.conv1", width, width, 1, 1)
        normed(f"{stage}.InvRes", width, 1, 3, 3, conv="dwconv", norm="norm")
        normed(f"{stage}.InvRes.conv2", width, width, 1, 1)
        normed(f"{stage}.aggregate", widths[min(index + 1, 3)], (paths + 1) * width, 1, 1)
    layer("cls_head.cls", 1000, widths[-1])
    return state
