"""PSANet's attention (Zhao et al., 2018), moved from each pixel's own window to the places of the map."""

from collections.abc import Sequence

import torch
from torch import Tensor

DISTRIBUTE = 1  # mmcv's code for psa_type="distribute"


def psamask_forward(windows: Tensor, output: Tensor, **psa: int) -> None:
    windows = windows.unflatten(1, (psa["h_mask"], psa["w_mask"]))
    output.copy_(_directed(_shift(windows, output.shape[2:], -1, psa), psa).flatten(1, 2))


def psamask_backward(grad: Tensor, grad_windows: Tensor, **psa: int) -> None:
    grad = _directed(grad.unflatten(1, grad.shape[2:]), psa)
    grad_windows.copy_(_shift(grad, (psa["h_mask"], psa["w_mask"]), 1, psa).flatten(1, 2))


def _directed(pairs: Tensor, psa: dict[str, int]) -> Tensor:
    """Collecting and distributing differ in which pixel of a pair comes first."""
    return pairs.permute(0, 3, 4, 1, 2) if psa["psa_type"] == DISTRIBUTE else pairs


def _shift(x: Tensor, size: Sequence[int], sign: int, psa: dict[str, int]) -> Tensor:
    """Moves each pixel's plane in [N, rows, columns, H, W] by its distance from a window's centre."""
    for axis, length, centre in zip((1, 2), size, (psa["half_h_mask"], psa["half_w_mask"]), strict=True):
        pixels = torch.arange(x.shape[axis + 2], device=x.device)
        source = torch.arange(length, device=x.device)[:, None] + sign * (pixels - centre)
        source = source[None, :, None, :, None].movedim((1, 3), (axis, axis + 2))
        inside = source.clamp(0, x.shape[axis] - 1)
        shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
        x = x.gather(axis, inside.expand(shape)).masked_fill_(inside != source, 0)
    return x
