"""What ResNet and AlterNet share."""

from collections.abc import Iterator
from typing import Any

import torch
from mmcv.cnn import build_norm_layer
from torch import Tensor, nn

from densevit.layers.units import Unit, residual_units
from densevit.models.backbones.base import Backbone


def norm_layer(norm_cfg: dict | None, width: int) -> nn.Module:
    return build_norm_layer(norm_cfg or dict(type="BN"), width)[1]


class ResidualNetwork(Backbone):
    """A stem, then stages that are lists of `Residual`s on NCHW maps."""

    stem: Any
    stages: Any
    span: str | None = None  # of the attention blocks' matrices, as in `Unit`

    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        x = self.run(self.stem, images.contiguous(memory_format=torch.channels_last))
        for stage in self.stages:
            for block in stage.children():
                x = self.run(block, x)
            yield x

    def units(self) -> Iterator[Unit]:
        yield Unit("stem", self.stem)
        yield from residual_units(self.stages, span=self.span)
