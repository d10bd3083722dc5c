"""The pyramid's enlarge-shift-add, one axis at a time. The backward pass gathers, so it is deterministic."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from densevit.ops.triton.bilinear import first_reader, neighbours, position, readers, reading, share

BLOCK, WARPS = 512, 1


def enlarge_shift_add(fine: Tensor, taps: Tensor, side: int, align_corners: bool) -> Tensor:
    """Adds to `fine` [B, H, W, C] each enlarged and shifted tap of `taps` [B, h, w, side * side * C].

    The taps go column by column.
    """
    (batch, height, width, channels), (h, w) = fine.shape, taps.shape[1:3]
    across = _Along.apply(taps.reshape(batch * h, w, 1, side, -1).contiguous(), None, width, align_corners)
    base = fine.reshape(batch, height, -1).contiguous()
    return _Along.apply(across.view(batch, h, width, side, channels), base, height, align_corners).view(
        fine.shape
    )


class _Along(torch.autograd.Function):
    """[N, source, M, shifts, C] to [N, target, M * C]: `base` plus the resized and shifted copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, base: Tensor | None, target: int, align_corners: bool) -> Tensor:
        count, source, groups, side, channels = x.shape
        ctx.axis, ctx.adds = (source, target, align_corners), base is not None
        ctx.shape, ctx.dtype = x.shape, x.dtype
        length = groups * channels
        result = x.new_empty(count, target, length) if base is None else torch.empty_like(base)
        _forward[(count * target, triton.cdiv(length, BLOCK))](
            x, x if base is None else base, result, groups, *reading(*ctx.axis),
            SIDE=int(side), C=int(channels), ADDS=base is not None, BLOCK=BLOCK, num_warps=WARPS,
        )  # fmt: skip
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        count, source, groups, side, channels = ctx.shape
        result = grad.new_empty(ctx.shape, dtype=ctx.dtype)
        _backward[(count * source * side, triton.cdiv(groups * channels, BLOCK))](
            grad.contiguous(), result, groups, *reading(*ctx.axis), *readers(*ctx.axis),
            SIDE=int(side), C=int(channels), BLOCK=BLOCK, num_warps=WARPS,
        )  # fmt: skip
        return result, grad if ctx.adds else None, None, None


@triton.jit
def _block(groups, SIDE, C, BLOCK):
    """This program's places in [M, C], those of its first shift in [M, shifts, C], and which exist."""
    place = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    return place, place + place // C * (SIDE - 1) * C, place < groups * C


@triton.jit
def _forward(
    x, base, result, groups, source, target, scale, offset,
    SIDE: tl.constexpr, C: tl.constexpr, ADDS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    place, spread, live = _block(groups, SIDE, C, BLOCK)
    line, index = tl.program_id(0).to(tl.int64), tl.program_id(0) % target
    own, first = line * groups * C + place, line // target * source
    total = tl.load(base + own, live).to(tl.float32) if ADDS else tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(SIDE):
        shifted = index + tap - SIDE // 2
        inside = live & ((shifted >= 0) & (shifted < target))
        before, after, weight = neighbours(shifted, source, scale, offset)
        copy = x + tap * C + spread
        total += (1 - weight) * tl.load(copy + (first + before) * groups * SIDE * C, inside, 0.0).to(
            tl.float32
        )
        total += weight * tl.load(copy + (first + after) * groups * SIDE * C, inside, 0.0).to(tl.float32)
    tl.store(result + own, total, live)


@triton.jit
def _backward(
    grad, result, groups, source, target, scale, offset, inverse, count,
    SIDE: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One shift of one source position sums over the `count` resized positions that it may have reached."""
    place, spread, live = _block(groups, SIDE, C, BLOCK)
    line, tap = tl.program_id(0) // SIDE, tl.program_id(0) % SIDE
    index, first = line % source, (line // source).to(tl.int64) * target
    start = first_reader(index, inverse, offset)
    total = tl.zeros((BLOCK,), tl.float32)
    for step in range(0, count, 4):
        for part in tl.static_range(4):  # so that several loads are under way at once
            reader = start + step + part
            shifted = reader - tap + SIDE // 2
            inside = live & ((reader < target) & (shifted >= 0) & (shifted < target))
            loaded = tl.load(grad + (first + shifted) * groups * C + place, inside, 0.0)
            total += share(position(reader, source, scale, offset), index) * loaded.to(tl.float32)
    tl.store(result + (line.to(tl.int64) * groups * SIDE + tap) * C + spread, total, live)
