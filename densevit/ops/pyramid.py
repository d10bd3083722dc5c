"""Adding an enlarged map to a finer one, directly or through a convolution."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.linear import linear
from densevit.ops.resampling import Band, bands, resize_matrix


def add_enlarged(fine: Tensor, coarse: Tensor, align_corners: bool) -> Tensor:
    """fine + resize(coarse), on NCHW maps. May overwrite `fine`."""
    if backend.is_plain():
        return fine + _resize(coarse, fine, align_corners)
    return _enlarge_shift_add(fine, [coarse.permute(0, 2, 3, 1)], align_corners)


def add_enlarged_conv(fine: Tensor, coarse: Tensor, weight: Tensor, align_corners: bool) -> Tensor:
    """fine + conv(resize(coarse), weight), for an odd kernel with zero padding. May overwrite `fine`.

    Resizing is linear and acts on each channel alone, so it commutes with mixing channels. Each tap of the
    kernel is therefore applied at the coarse resolution, and only its result is enlarged and shifted.
    """
    side = weight.shape[-1]
    if backend.is_plain():
        return fine + F.conv2d(_resize(coarse, fine, align_corners), weight, padding=side // 2)
    pixels = coarse.permute(0, 2, 3, 1)
    rows = weight.permute(2, 3, 0, 1).flatten(1, 2).unbind()  # each [side * O, I]
    return _enlarge_shift_add(fine, (linear(pixels, row) for row in rows), align_corners, side)


def _resize(coarse: Tensor, fine: Tensor, align_corners: bool) -> Tensor:
    return F.interpolate(coarse, fine.shape[2:], mode="bilinear", align_corners=align_corners)


def _enlarge_shift_add(fine: Tensor, rows: Any, align_corners: bool, side: int = 1) -> Tensor:
    """Adds each kernel row's taps [B, h, w, side * C] to `fine`: first along the width, then the height."""
    batch, channels, height, width = fine.shape
    total = fine.permute(0, 2, 3, 1).reshape(batch, height, width * channels)
    across = tuple(range(-(side // 2), side // 2 + 1))
    for shift, taps in zip(across, rows, strict=True):
        h, w = taps.shape[1:3]
        taps = taps.to(fine.dtype).reshape(batch * h, w * side, channels)
        wide = _along(Axis(w, width, align_corners, across), taps, None)
        total = _along(Axis(h, height, align_corners, (shift,)), wide.view(batch, h, -1), total)
    return total.view(batch, height, width, channels).permute(0, 3, 1, 2)


class Axis(NamedTuple):
    """Resizes one copy of the source for each shift, shifts it with zeros coming in, and sums them."""

    source: int
    target: int
    align_corners: bool
    shifts: tuple[int, ...]
    transposed: bool = False

    def matrix(self, device: torch.device | None = None) -> Tensor:
        """[target, source * shifts], or its transpose."""
        resize = resize_matrix(self.source, self.target, self.align_corners, device)
        copies = [F.pad(resize, (0, 0, -shift, shift)) for shift in self.shifts]
        matrix = torch.stack(copies, dim=2).flatten(1)
        return matrix.T if self.transposed else matrix


def _along(axis: Axis, x: Tensor, total: Tensor | None) -> Tensor:
    """total + matrix @ x, for x [N, columns, C]."""
    if backend.is_triton(x):
        from densevit.ops.triton import pyramid as kernels

        return kernels.along(x, total, *axis)
    if torch.compiler.is_compiling():
        product = axis.matrix(x.device).to(x.dtype).expand(x.shape[0], -1, -1).bmm(x)
        return product if total is None else total + product
    return _Banded.apply(axis, x, total)


@lru_cache(maxsize=512)
def _bands(axis: Axis, dtype: torch.dtype, device: torch.device) -> list[Band]:
    # A GPU prefers fewer launches to fewer multiplications.
    return bands(axis.matrix(), 16 if device.type == "cpu" else 512, dtype, device)


class _Banded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: Axis, x: Tensor, total: Tensor | None) -> Tensor:
        ctx.axis = axis
        parts = _bands(axis, x.dtype, x.device)
        result = (
            x.new_empty(len(x), parts[-1].rows.stop, x.shape[2]) if total is None else torch.empty_like(total)
        )
        for rows, columns, matrix in parts:
            matrices = matrix.expand(len(x), -1, -1)
            if total is None:
                torch.bmm(matrices, x[:, columns], out=result[:, rows])
            else:
                torch.baddbmm(total[:, rows], matrices, x[:, columns], out=result[:, rows])
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        transposed = ctx.axis._replace(transposed=not ctx.axis.transposed)
        return (
            None,
            _Banded.apply(transposed, grad.contiguous(), None),
            grad if ctx.needs_input_grad[2] else None,
        )
