"""What the two light models share. They are made to learn from few images in few steps."""

from math import inf
from typing import Any, ClassVar

from torch import Tensor

from densevit.checkpoints.bands import bands_of
from densevit.errors import UserError
from densevit.layers.detail_decoder import GRID, STRIDES, DetailDecoder
from densevit.layers.patches import pad_to_multiple


class Light:
    """A `backbone` under a `DetailDecoder`."""

    reads_any_maps = True  # and sizes itself for them
    cpu_bf16 = True  # it trains in bf16 on a CPU that has instructions for it
    # Where `init` departs from the task's `Recipe`. No schedule is published, so it always fits one.
    recipe: ClassVar[dict[str, Any]] = dict(enough=inf, epochs=30, on_cpu=(256, 4))

    backbone: Any

    def add_decoder(self, widths: tuple[int, ...], levels: int) -> None:
        if not hasattr(self.backbone, "out_channels") or len(widths) != len(STRIDES):
            raise UserError(f"{type(self).__name__} takes one of densevit's backbones, and three widths.")
        self.decoder = DetailDecoder(self.backbone.out_channels, bands_of(self), widths, levels)

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        """The decoder's levels. They cover the images, and any zeros that complete the last patches."""
        patch = max(GRID, *self.backbone.out_strides)
        images = pad_to_multiple(images.permute(0, 2, 3, 1), patch).permute(0, 3, 1, 2)
        return self.decoder(images, self.backbone(images))
