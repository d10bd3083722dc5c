"""A feature pyramid for backbones of a single stride, as in BEiT and ViTDet (arXiv 2203.16527)."""

import math
from collections.abc import Sequence

from mmengine.model import BaseModule
from torch import Tensor, nn

from densevit import mmcv_ops
from densevit.errors import UserError
from densevit.registry import MODELS


class ChannelNorm(nn.LayerNorm):
    """LayerNorm over the channels of an NCHW map. Unlike BatchNorm, it suits a detector's small batches."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


@MODELS.register_module()
class Pyramid(BaseModule):
    """Enlarges maps by transposed convolutions and shrinks them by max-pooling. Channels do not change.

    Args:
        in_channels: One entry for each of `out_strides`, or a single one, whose map then feeds all levels.
        in_stride: The backbone's stride.
    """

    def __init__(
        self, in_channels: Sequence[int], in_stride: int = 16, out_strides: Sequence[int] = (4, 8, 16, 32)
    ) -> None:
        super().__init__()
        if len(in_channels) not in (1, len(out_strides)):
            raise UserError(f"in_channels={in_channels} must have 1 entry, or 1 for each of {out_strides}.")
        self.in_channels = list(in_channels)
        self.contiguous = mmcv_ops.is_compiled()
        widths = self.in_channels * (len(out_strides) // len(in_channels))
        self.levels = nn.ModuleList(
            _resampler(width, in_stride, stride) for width, stride in zip(widths, out_strides, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if len(maps) != len(self.in_channels):
            raise UserError(
                f"The backbone gives {len(maps)} maps and the Pyramid takes {len(self.in_channels)}. "
                "Make the backbone's out_indices and the Pyramid's in_channels agree."
            )
        outputs = (level(maps[index % len(maps)]) for index, level in enumerate(self.levels))
        return tuple(x.contiguous() if self.contiguous else x for x in outputs)


def _resampler(width: int, in_stride: int, out_stride: int) -> nn.Module:
    doublings = math.log2(in_stride / out_stride)
    if not doublings.is_integer():
        raise UserError(
            f"A Pyramid halves and doubles, so it cannot turn stride {in_stride} into {out_stride}. "
            "Give the backbone a stride that is a power of two, such as stride=16."
        )
    if doublings < 0:
        return nn.MaxPool2d(out_stride // in_stride, ceil_mode=True)
    layers: list[nn.Module] = []
    for _ in range(int(doublings)):
        layers += [ChannelNorm(width), nn.GELU()] if layers else []
        layers.append(nn.ConvTranspose2d(width, width, 2, stride=2))
    return nn.Sequential(*layers)
