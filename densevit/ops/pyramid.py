"""Adding an enlarged map to a finer one, directly or through a convolution."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend
from densevit.ops.linear import linear
from densevit.ops.resampling import Band, bands, resize_matrix


def add_enlarged(fine: Tensor, coarse: Tensor, align_corners: bool, kernel: Tensor | None = None) -> Tensor:
    """fine + conv(resize(coarse), kernel) on NCHW maps. With gradients off, it may overwrite `fine`.

    The kernel, if any, has an odd side and zero padding. Resizing is linear and acts on each channel alone,
    so it commutes with mixing channels: each tap is applied at the coarse resolution, and only its result
    is enlarged, shifted and added.
    """
    side = 1 if kernel is None else kernel.shape[-1]
    if backend.is_plain():
        enlarged = F.interpolate(coarse, fine.shape[2:], mode="bilinear", align_corners=align_corners)
        return fine + (enlarged if kernel is None else F.conv2d(enlarged, kernel, padding=side // 2))

    uses_kernel = backend.uses_kernel(add_enlarged, fine, coarse, align_corners, kernel)
    fine, coarse = fine.permute(0, 2, 3, 1), coarse.permute(0, 2, 3, 1)
    if uses_kernel:
        from densevit.ops.triton.pyramid import enlarge_shift_add

        tapped = coarse if kernel is None else _mix_channels(coarse, kernel.permute(3, 2, 0, 1).flatten(0, 2))
        return enlarge_shift_add(fine, tapped, side, align_corners).permute(0, 3, 1, 2)

    taps = None if kernel is None else kernel.permute(2, 3, 0, 1).flatten(1, 2)  # [side, side * O, I]
    (batch, height, width, channels), (h, w) = fine.shape, coarse.shape[1:3]
    shifts = tuple(range(-(side // 2), side // 2 + 1))
    total = fine.reshape(batch, height, width * channels)
    for shift, row in zip(shifts, [None] if taps is None else taps.unbind(), strict=True):
        x = (coarse if row is None else _mix_channels(coarse, row)).to(fine.dtype)
        x = _along(Axis(w, width, align_corners, shifts), x.reshape(batch * h, w * side, channels), None)
        total = _along(Axis(h, height, align_corners, (shift,)), x.view(batch, h, -1), total)
    return total.view(fine.shape).permute(0, 3, 1, 2)


def _mix_channels(x: Tensor, weight: Tensor) -> Tensor:
    """In float32 a GPU gives convolutions its tensor cores, and not plain products."""
    if x.is_cpu or x.dtype != torch.float32:
        return linear(x, weight)
    return F.conv2d(x.permute(0, 3, 1, 2), weight[:, :, None, None]).permute(0, 2, 3, 1)


class Axis(NamedTuple):
    """Resizes one copy of the source for each shift, shifts it with zeros coming in, and sums them."""

    source: int
    target: int
    align_corners: bool
    shifts: tuple[int, ...]
    transposed: bool = False

    def matrix(self, dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """[target, source * shifts], or its transpose."""
        resize = resize_matrix(self.source, self.target, self.align_corners, dtype, device)
        reach = max(abs(shift) for shift in self.shifts)
        padded = F.pad(resize, (0, 0, reach, reach))
        matrix = torch.stack([padded.narrow(0, reach + shift, self.target) for shift in self.shifts], dim=2)
        return matrix.flatten(1).T if self.transposed else matrix.flatten(1)


def _along(axis: Axis, x: Tensor, total: Tensor | None) -> Tensor:
    """total + matrix @ x, for x [N, columns, C]."""
    if torch.compiler.is_compiling():
        product = axis.matrix(x.dtype, x.device).expand(x.shape[0], -1, -1).bmm(x)
        return product if total is None else total + product
    return _Product.apply(axis, x, total) if torch.is_grad_enabled() else _product(axis, x, total)


def _product(axis: Axis, x: Tensor, total: Tensor | None) -> Tensor:
    """Band by band, and into `total` itself."""
    matrix, parts = _banded(axis, x.dtype, x.device)
    result = x.new_empty(len(x), len(matrix), x.shape[2]) if total is None else total
    for rows, columns in parts:
        matrices = matrix[rows, columns].expand(len(x), -1, -1)
        if total is not None:
            total[:, rows].baddbmm_(matrices, x[:, columns])
        elif len(parts) == 1:
            torch.bmm(matrices, x[:, columns], out=result)
        else:  # straight into strided rows, a CPU would multiply the batch one matrix at a time
            result[:, rows] = matrices.bmm(x[:, columns])
    return result


@lru_cache(maxsize=512)
def _banded(axis: Axis, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, list[Band]]:
    # A GPU prefers fewer launches to fewer multiplications.
    height = 16 if device.type == "cpu" else 512
    return axis.matrix(dtype, device).contiguous(), bands(axis.matrix(torch.float64), height)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, axis: Axis, x: Tensor, total: Tensor | None) -> Tensor:
        ctx.axis = axis
        return _product(axis, x, None if total is None else total.clone())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor | None]:
        transposed = ctx.axis._replace(transposed=not ctx.axis.transposed)
        return None, _along(transposed, grad.contiguous(), None), grad if ctx.needs_input_grad[2] else None
