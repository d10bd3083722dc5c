"""MLP-Mixer (Tolstikhin et al., arXiv 2105.01601)."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from densevit.checkpoints.vit import convert_mixer
from densevit.errors import UserError
from densevit.layers.mlp import MLP, init_linears
from densevit.layers.norms import layer_norm_eps
from densevit.layers.residual import Residual, drop_path_rates
from densevit.layers.units import Unit, entry_unit, patch_tokens, residual_units
from densevit.models.backbones.base import Weights
from densevit.models.backbones.single_stride import HALF, SingleStride
from densevit.registry import MODELS


@dataclass(frozen=True)
class Sizes:
    width: int
    depth: int
    patch: int = 16


class TokenMLP(MLP):
    """Mixes the N of B x N x C, alike for every channel."""

    def forward(self, x: Tensor) -> Tensor:
        # On strided input, F.linear falls back to a slower batched product.
        return super().forward(x.mT.contiguous()).mT


class Block(nn.Module):
    def __init__(self, tokens: int, width: int, dropout: float, drop_path: float, eps: float) -> None:
        super().__init__()
        self.tokens = Residual(
            "mlp", nn.LayerNorm(width, eps), TokenMLP(tokens, width // 2, dropout), drop_path
        )
        self.mlp = Residual("mlp", nn.LayerNorm(width, eps), MLP(width, 4 * width, dropout), drop_path)

    def forward(self, x: Tensor) -> Tensor:
        return self.mlp(self.tokens(x))


@MODELS.register_module()
class MLPMixer(SingleStride):
    """Its weights fix the number of patches, so it takes images of `image_size` only."""

    family = "mixer"
    takes_one_size = True
    convert_weights = staticmethod(convert_mixer)
    archs: ClassVar = {
        "small": Sizes(512, 8),
        "base": Sizes(768, 12),
        "large": Sizes(1024, 24),
        "small32": Sizes(512, 8, patch=32),
        "base32": Sizes(768, 12, patch=32),
    }
    imagenet: ClassVar = {
        "base": Weights("hf:timm/mixer_b16_224.goog_in21k_ft_in1k", HALF, HALF),
        "large": Weights("hf:timm/mixer_l16_224.goog_in21k_ft_in1k", HALF, HALF),
    }

    def __init__(
        self,
        arch: str | Mapping[str, Any] = "base",
        norm_cfg: dict | None = None,
        drop_path_rate: float = 0.0,
        image_size: int | Sequence[int] = 224,
        output_norm: bool = False,
        classify: bool = False,
        dropout: float = 0.0,
        in_channels: int = 3,
        **usual: Any,
    ) -> None:
        sizes, eps = self.sizes(arch), layer_norm_eps(norm_cfg, 1e-6)
        super().__init__(arch, image_size, output_norm, classify, eps, in_channels, stride=None, **usual)
        self.blocks = nn.ModuleList(
            Block(self.grid[0] * self.grid[1], sizes.width, dropout, rate, eps)
            for rate in drop_path_rates(drop_path_rate, [sizes.depth])[0]
        )
        init_linears(self)
        self.freeze()

    def embed(self, images: Tensor) -> Tensor:
        if images.shape[2:] != self.image_size:
            own, given = ("x".join(map(str, size)) for size in (self.image_size, images.shape[2:]))
            raise UserError(
                f"This MLP-Mixer takes images of {own} (height x width) only, not {given}. "
                "Crop, pad or slide to that size, or train one with another image_size."
            )
        return super().embed(images)

    def stage_tokens(self, patches: Tensor) -> Iterator[Tensor]:
        x = patches.flatten(1, 2)
        for blocks in self.stage_blocks:
            for index in blocks:
                x = self.run(self.blocks[index], x)
            yield x

    def units(self) -> Iterator[Unit]:
        yield entry_unit(0, self.blocks[0], patch_tokens(self.patch))
        yield from residual_units(self.blocks, patch_tokens(self.patch))
