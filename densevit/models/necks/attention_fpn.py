"""RetinaNet's feature pyramid with stand-alone self-attention for its 3x3 convolutions (arXiv 1906.05909)."""

from collections.abc import Sequence

from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.sasa import SASA
from densevit.registry import MODELS


@MODELS.register_module()
class AttentionFPN(BaseModule):
    """The first four arguments are those of mmdet's FPN. Each extra level comes from the output before it."""

    def __init__(
        self,
        in_channels: Sequence[int],
        out_channels: int = 256,
        num_outs: int = 5,
        start_level: int = 1,
        window: int = 7,
        heads: int = 8,
    ) -> None:
        super().__init__()
        self.start_level = start_level
        self.laterals = nn.ModuleList(
            nn.Conv2d(width, out_channels, 1) for width in in_channels[start_level:]
        )
        self.outputs = nn.ModuleList(
            SASA(out_channels, out_channels, 1 if level < len(self.laterals) else 2, window, heads)
            for level in range(num_outs)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        merged = [lateral(x) for lateral, x in zip(self.laterals, maps[self.start_level :], strict=True)]
        for level in reversed(range(len(merged) - 1)):
            merged[level] = merged[level] + F.interpolate(merged[level + 1], merged[level].shape[2:])
        levels: list[Tensor] = []
        for level, layer in enumerate(self.outputs):
            levels.append(layer(merged[level] if level < len(merged) else levels[-1]))
        return tuple(levels)
