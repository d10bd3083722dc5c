"""Autocast's rounding, applied ahead of the product that would apply it."""

import torch
from torch import Tensor


def autocast_input(x: Tensor) -> Tensor:
    """`x` in the type that a convolution or a matrix product would read it in."""
    device = x.device.type
    casts = x.dtype == torch.float32 and device != "meta" and torch.is_autocast_enabled(device)
    return x.to(torch.get_autocast_dtype(device)) if casts else x
