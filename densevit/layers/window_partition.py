"""Cuts channels-last tokens into square windows that do not overlap, and joins them again."""

from torch import Tensor


def split_windows(x: Tensor, side: int) -> Tensor:
    """B x H x W x C, with H and W multiples of `side`, to (B * windows) x side**2 x C."""
    _, height, width, channels = x.shape
    cut = x.reshape(-1, height // side, side, width // side, side, channels)
    return cut.transpose(2, 3).reshape(-1, side * side, channels)


def join_windows(windows: Tensor, side: int, height: int, width: int) -> Tensor:
    channels = windows.shape[2]
    cut = windows.reshape(-1, height // side, width // side, side, side, channels)
    return cut.transpose(2, 3).reshape(-1, height, width, channels)
