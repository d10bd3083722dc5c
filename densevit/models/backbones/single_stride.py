"""What ViT and MLP-Mixer share: one grid of patches, which keeps its stride through all blocks."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.layers.patches import on_tokens, pad_to_at_least, pad_to_multiple
from densevit.models.backbones.base import Backbone

STAGES = 4
# The normalisation of Google's weights, which maps pixels to [-1, 1].
HALF = (127.5, 127.5, 127.5)


class SingleStride(Backbone):
    """A stage is a quarter of the blocks. `densevit.Pyramid` turns the four outputs into a pyramid.

    Args:
        image_size: The input for which weights that depend on it are made: a side, or (height, width).
        output_norm: Gives each output a LayerNorm. Only the last comes with ImageNet weights.
        classify: Keeps the classifier's final LayerNorm, on the last output.
        stride: Makes a patch of this many pixels, by resizing the image. Pyramids need a power of two.
    """

    classifier_options: ClassVar = dict(out_indices=(-1,), classify=True)
    pads = True  # completes the last patches with zeros, and otherwise drops them
    blocks: nn.ModuleList

    def __init__(
        self,
        arch: str | Mapping[str, Any],
        image_size: int | Sequence[int],
        output_norm: bool,
        classify: bool,
        eps: float,
        in_channels: int,
        stride: int | None,
        **usual: Any,
    ) -> None:
        sizes = self.sizes(arch)
        if sizes.depth < STAGES:
            raise UserError(f"depth={sizes.depth} must be at least {STAGES}, which gives each stage a block.")
        if stride is not None and stride < 1:
            raise UserError(f"stride={stride} must be positive.")
        stride = stride or sizes.patch
        super().__init__(arch, [sizes.width] * STAGES, [stride] * STAGES, **usual)
        height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.image_size, self.patch, self.classify = (height, width), stride, classify
        self.pads = self.pads or stride != sizes.patch
        spare = stride - 1 if self.pads else 0
        self.grid = (max((height + spare) // stride, 1), max((width + spare) // stride, 1))
        self.stage_blocks = [
            range(sizes.depth * stage // STAGES, sizes.depth * (stage + 1) // STAGES)
            for stage in range(STAGES)
        ]
        self.patch_embed = nn.Conv2d(in_channels, sizes.width, sizes.patch, sizes.patch)
        normed = {*(self.out_indices if output_norm else ()), *([STAGES - 1] if classify else ())}
        self.out_norms = nn.ModuleDict(
            {str(stage): nn.LayerNorm(sizes.width, eps) for stage in sorted(normed)}
        )

    @abstractmethod
    def stage_tokens(self, patches: Tensor) -> Iterator[Tensor]:
        """From B x h x w x C patches, yields each stage's B x N x C tokens, which end with the patches."""

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        patches = self.embed(images)
        height, width = patches.shape[1:3]
        for stage, tokens in enumerate(self.stage_tokens(patches)):
            x = tokens[:, tokens.shape[1] - height * width :]
            if str(stage) in self.out_norms:
                x = self.out_norms[str(stage)](x)
            yield x.unflatten(1, (height, width)).permute(0, 3, 1, 2)

    def embed(self, images: Tensor) -> Tensor:
        pad = pad_to_multiple if self.pads else pad_to_at_least
        pixels = pad(images.permute(0, 2, 3, 1), self.patch).contiguous()
        if (kernel := self.patch_embed.kernel_size[0]) != self.patch:
            size = [side // self.patch * kernel for side in pixels.shape[1:3]]
            pixels = on_tokens(lambda x: F.interpolate(x, size, mode="bilinear"), pixels)
        # Under autocast the residual sum keeps the parameters' precision, with a position table or without.
        return on_tokens(self.patch_embed, pixels).to(self.patch_embed.weight.dtype)

    def last_tokens(self, images: Tensor) -> Tensor:
        return deque(self.stage_tokens(self.embed(images)), maxlen=1)[0]

    def stage_parts(self) -> list[list[Any]]:
        return [[self.patch_embed], *([self.blocks[i] for i in blocks] for blocks in self.stage_blocks)]

    def may_stay_new(self, key: str) -> bool:
        return key.startswith("out_norms.") and not self.classify
