"""ResNet's convolutions."""

import torch
from torch import Tensor, nn


def conv(channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1) -> nn.Conv2d:
    """Without bias, padded to keep the size, and with He's initialisation."""
    layer = nn.Conv2d(channels, width, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class FoldedConv(nn.Conv2d):
    """A convolution and a frozen BatchNorm, which is a fixed `scale` and `shift` of each channel.

    Scaling the weight instead of the output gives the same function and gradients, and keeps one map fewer.
    """

    scale: Tensor
    shift: Tensor

    def __init__(
        self, channels: int, width: int, kernel: int = 1, stride: int = 1, dilation: int = 1
    ) -> None:
        super().__init__(channels, width, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
        self.register_buffer("scale", torch.ones(width, 1, 1, 1))
        self.register_buffer("shift", torch.zeros(width))

    def reset_parameters(self) -> None:
        nn.init.kaiming_normal_(self.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        return self._conv_forward(x, self.weight * self.scale, self.shift)
