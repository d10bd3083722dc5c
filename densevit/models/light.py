"""What the two light models share. They are made to learn from few images in few steps."""

from math import inf
from typing import Any, ClassVar

from torch import Tensor

from densevit.checkpoints.bands import bands_of
from densevit.errors import UserError
from densevit.layers.detail_decoder import STRIDES, DetailDecoder
from densevit.layers.patches import pad_to_multiple

WIDTHS = (256, 128, 48, 32)


class Light:
    """A `backbone` under a `DetailDecoder`."""

    reads_any_maps = True  # and sizes itself for them
    cpu_bf16 = True  # it trains in bf16 on a CPU that has instructions for it
    # Where `init` departs from the task's `Recipe`. No schedule is published, so it always fits one.
    recipe: ClassVar[dict[str, Any]] = dict(enough=inf, epochs=50, whole=800)
    cpu_recipe: ClassVar[dict[str, Any]] = dict(side=256, pixels=4 * 256**2, head_start=3)

    backbone: Any

    def add_decoder(self, widths: tuple[int, ...], strides: tuple[int, ...]) -> None:
        if not hasattr(self.backbone, "out_channels") or len(widths) != len(STRIDES):
            raise UserError(f"{type(self).__name__} takes one of densevit's backbones, and four widths.")
        self.decoder = DetailDecoder(self.backbone.out_channels, bands_of(self.backbone), widths, strides)

    def extract_feat(self, images: Tensor) -> tuple[Tensor, ...]:
        """The decoder's maps, which cover the padded images."""
        images = self.padded(images)
        return self.decoder(images, self.backbone(images))

    def padded(self, images: Tensor) -> Tensor:
        """With zeros that complete the last patches."""
        patch = max(STRIDES[0], *self.backbone.out_strides)
        return pad_to_multiple(images.permute(0, 2, 3, 1), patch).permute(0, 3, 1, 2)
