"""RetinaNet's head with stand-alone self-attention for its 3x3 convolutions (arXiv 1906.05909)."""

from typing import Any

from torch import nn

from densevit.layers.sasa import SASA
from densevit.models.detection.retina_head import RetinaHead
from densevit.registry import MODELS


@MODELS.register_module()
class AttentionRetinaHead(RetinaHead):
    """Takes RetinaHead's arguments too. The predictors are the 1x1 convolutions that mix the heads."""

    def __init__(
        self, num_classes: int, in_channels: int, window: int = 7, heads: int = 8, **options: Any
    ) -> None:
        self.window, self.heads = window, heads
        super().__init__(num_classes, in_channels, **options)

    def _init_layers(self) -> None:
        self.cls_convs, self.reg_convs = self._tower(), self._tower()
        width = self.feat_channels if self.stacked_convs else self.in_channels
        self.retina_cls = nn.Conv2d(width, self.num_base_priors * self.cls_out_channels, 1)
        self.retina_reg = nn.Conv2d(width, self.num_base_priors * self.bbox_coder.encode_size, 1)

    def _tower(self) -> nn.ModuleList:
        tower = nn.ModuleList()
        for depth in range(self.stacked_convs):
            channels = self.feat_channels if depth else self.in_channels
            layer = SASA(channels, self.feat_channels, window=self.window, heads=self.heads)
            nn.init.normal_(layer.value.weight, std=0.01)
            tower.append(nn.Sequential(layer, nn.ReLU()))
        return tower
