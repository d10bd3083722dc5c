"""The position encoding generator of CPVT and Twins (arXiv 2102.10882)."""

from typing import Any

from torch import Tensor, nn

from densevit.layers.patches import on_tokens


class PEG(nn.Module):
    """x + a depthwise convolution of x, on B x H x W x C tokens. Only zero padding reveals position."""

    def __init__(self, width: int, kernel_size: int = 3, padding_mode: Any = "zeros") -> None:
        super().__init__()
        self.proj = nn.Conv2d(
            width, width, kernel_size, padding=kernel_size // 2, groups=width, padding_mode=padding_mode
        )

    def forward(self, x: Tensor) -> Tensor:
        return x + on_tokens(self.proj, x)
