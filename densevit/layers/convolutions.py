"""ResNet's convolution."""

from torch import nn


def conv(channels: int, width: int, kernel: int = 1, stride: int = 1) -> nn.Conv2d:
    """Without bias, padded to keep the size, and with He's initialisation."""
    layer = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
