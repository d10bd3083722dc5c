"""One axis of a bilinear resize, inside kernels."""

import math

import triton
import triton.language as tl

from densevit.ops.resampling import scale_and_offset


def reading(source: int, target: int, align_corners: bool) -> tuple[int, int, float, float]:
    """The arguments that describe an axis to a kernel: source, target, scale and offset."""
    return source, target, *scale_and_offset(source, target, align_corners)


def readers(source: int, target: int, align_corners: bool) -> tuple[float, int]:
    """The inverse of the scale, and how many resized positions can read one source position."""
    scale, _ = scale_and_offset(source, target, align_corners)
    inverse = 1 / scale if scale else float(target)
    return inverse, min(math.ceil(2 * inverse), target)


@triton.jit
def position(index, source, scale, offset):
    """Where a resized position reads the source."""
    place = index * tl.cast(scale, tl.float32) + tl.cast(offset, tl.float32)  # Inductor passes floats as fp64
    return tl.minimum(tl.maximum(place, 0.0), source - 1.0)


@triton.jit
def neighbours(index, source, scale, offset):
    """The source positions before and after that place, and the latter's weight."""
    place = position(index, source, scale, offset)
    before = place.to(tl.int32)
    return before, tl.minimum(before + 1, source - 1), place - before


@triton.jit
def share(place, source_index):
    """The weight of a source position in what is read at `place`."""
    return tl.maximum(1.0 - tl.abs(place - source_index), 0.0)


@triton.jit
def first_reader(source_index, inverse, offset):
    """The first resized position in which a source position has a share."""
    start = (source_index - 1.0 - tl.cast(offset, tl.float32)) * tl.cast(inverse, tl.float32)
    return tl.maximum(tl.floor(start).to(tl.int32) + 1, 0)


@triton.jit
def first_from(source_index, source, target, inverse, offset):
    """The first resized position that reads at or after a source position."""
    start = tl.ceil((source_index - tl.cast(offset, tl.float32)) * tl.cast(inverse, tl.float32)).to(tl.int32)
    return tl.where(source_index == 0, 0, tl.where(source_index == source, target, tl.minimum(start, target)))
