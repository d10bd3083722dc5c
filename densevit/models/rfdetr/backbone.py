"""DINOv2 with attention inside windows, which is RF-DETR's backbone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from densevit.checkpoints.reading import State
from densevit.errors import UserError
from densevit.layers.norms import layer_norm_eps
from densevit.layers.patches import pad_to_multiple
from densevit.layers.positions import cubic_filter, resize_table
from densevit.models.backbones.single_stride import STAGES
from densevit.models.backbones.vit import DINOv2
from densevit.ops import backend
from densevit.registry import MODELS

LAST = str(STAGES - 1)


@MODELS.register_module()
class WindowedDINOv2(DINOv2):
    """Each window has its own copy of the class token, and all outputs share the final norm.

    Args:
        patch: The side of a patch. DINOv2's weights, made for 14, are resampled for another.
        windows: How many windows lie along each side of the image.
        stage_ends: The number of blocks before each output; by default, each quarter of them. The block after
            an output attends to the whole image, as in the published weights. All others attend in windows.
        options: Those of `DINOv2`.
    """

    pads = True

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "small",
        patch: int = 16,
        windows: int = 2,
        stage_ends: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        if patch < 1 or windows < 1:
            raise UserError(f"patch={patch} and windows={windows} must be positive.")
        super().__init__(asdict(self.sizes(arch)) | dict(patch=patch), **options)
        self.arch, self.windows, depth = arch, windows, len(self.blocks)
        if self.pos_embed is None or self.extra_tokens != 1 or self.register_tokens is not None or self.pegs:
            raise UserError("WindowedDINOv2 takes learned positions and one class token, and no others.")
        ends = [blocks.stop for blocks in self.stage_blocks] if stage_ends is None else list(stage_ends)
        if len(ends) != STAGES or any(a >= b for a, b in pairwise([0, *ends, depth + 1])):
            raise UserError(f"stage_ends={stage_ends} must be {STAGES} rising numbers from 1 to {depth}.")
        self.stage_ends = ends
        self.stage_blocks = [range(*pair) for pair in pairwise([0, *ends])]
        eps = layer_norm_eps(options.get("norm_cfg"), 1e-6)
        self.out_norms = nn.ModuleDict({LAST: nn.LayerNorm(self.out_channels[0], eps)})
        self.requires_grad_(True).blocks[ends[-1] :].requires_grad_(False)  # these never run
        self.freeze()

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        patches = self.embed(images)
        (batch, height, width, channels), across = patches.shape, self.windows
        assert self.pos_embed is not None and self.cls_token is not None
        table = self.pos_embed[:, 1:]
        if backend.is_plain() or (height, width) != self.grid:  # an exported model serves any size
            table = resize_table(table, self.grid, (height, width), antialias=True)
        x = pad_to_multiple(patches + table.reshape(height, width, channels), across)
        rows, columns = x.shape[1] // across, x.shape[2] // across
        x = x.reshape(batch, across, rows, across, columns, channels).transpose(2, 3).flatten(3, 4)
        token = (self.cls_token + self.pos_embed[:, :1]).expand(batch, across, across, 1, channels)
        x = torch.cat([token, x], 3)  # B x windows x windows x tokens x C

        for blocks in self.stage_blocks:
            for index in blocks:
                tokens = x.flatten(1, 3) if index in self.stage_ends else x.flatten(0, 2)
                x = self.run(self.blocks[index], tokens, None).view_as(x)
            cut = x[:, :, :, 1:].reshape(batch, across, across, rows, columns, channels).transpose(2, 3)
            joined = cut.reshape(batch, across * rows, across * columns, channels)[:, :height, :width]
            yield self.out_norms[LAST](joined).permute(0, 3, 1, 2)

    def may_stay_new(self, key: str) -> bool:
        return False

    def convert_weights(self, state: State) -> State:
        """Resamples the patch kernel of DINOv2's own files. RF-DETR's come with ours named, and must fit."""
        key, is_foreign = "patch_embed.weight", "patch_embed.weight" not in state
        state = super().convert_weights(state)
        if is_foreign and key in state and state[key].ndim == 4 and state[key].shape[-1] != self.patch:
            # The new kernel answers a patch as the old one would answer that patch resized.
            kernel = state[key].float()
            resize = cubic_filter(self.patch, kernel.shape[-1], kernel)
            state[key] = resize.T @ kernel @ resize
        return state
