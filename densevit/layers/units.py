"""A backbone as a sequence of units, which is all that the analyses know of it.

A backbone takes part with one method, `units()`, which yields its `Unit`s in the order that they run.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor, nn

from densevit.layers.residual import Residual

# From a unit's tensor and the images' (height, width) to a B x C x H x W map.
View = Callable[[Tensor, Sequence[int]], Tensor]


def channels_first(x: Tensor, size: Sequence[int]) -> Tensor:
    return x


def channels_last(x: Tensor, size: Sequence[int]) -> Tensor:
    return x.permute(0, 3, 1, 2)


def patch_tokens(stride: int) -> View:
    """For a sequence that ends with the patches, row by row. Tokens before them are dropped."""

    def view(x: Tensor, size: Sequence[int]) -> Tensor:
        x, grid = x.flatten(1, -2), [-(-side // stride) for side in size]
        if math.prod(grid) > x.shape[1]:  # the model drops incomplete patches instead of padding them
            grid = [max(side // stride, 1) for side in size]
        return channels_last(x[:, -math.prod(grid) :].unflatten(1, grid), size)

    return view


@dataclass(frozen=True, eq=False)
class Unit:
    """One step of a backbone, and where to read or remove it.

    Args:
        kind: "stem", "embedding", "downsampling", "attention", "mlp" or "conv".
        module: Its output is the unit's feature, after any residual sum; with `at_input`, its input is.
        branch: The module whose output is added to the shortcut. Zeroing that removes the unit.
        spatial: A conv block's 3 x 3 convolution, if the identity can take its place.
        path: The unit's index on the last axis but one, where paths run as a batch.
        span: Whether its softmax is a square matrix over the whole "grid", or over each "window".
        table: The h x w x C position vectors that the unit adds.
    """

    kind: str
    module: nn.Module
    view: View = channels_first
    at_input: bool = False
    branch: nn.Module | None = None
    spatial: nn.Conv2d | None = None
    path: int | None = None
    span: Literal["grid", "window"] | None = None
    table: Tensor | None = None


def entry_unit(stage: int, block: nn.Module, view: View = channels_first, table: Any = None) -> Unit:
    """The stem or the downsampling that feeds a stage's first block."""
    return Unit("downsampling" if stage else "stem", block, view, at_input=True, table=table)


def square_table(table: Tensor | None) -> Tensor | None:
    """1 x n² x C to n x n x C."""
    return None if table is None else table[0].unflatten(0, (math.isqrt(table.shape[1]), -1))


def conv_unit(block: nn.Module, branch: nn.Module) -> Unit:
    convs = [conv for conv in block.modules() if isinstance(conv, nn.Conv2d)]
    wide = [conv for conv in convs if conv.kernel_size != (1, 1) and conv.in_channels == conv.out_channels]
    strided = any(conv.stride != (1, 1) for conv in convs)
    return Unit("conv", block, branch=branch, spatial=wide[-1] if wide and not strided else None)


def residual_units(blocks: nn.Module, view: View = channels_first, span: Any = None) -> Iterator[Unit]:
    """A unit for each `Residual` in `blocks`."""
    for part in blocks.modules():
        if isinstance(part, Residual) and part.kind == "conv":
            yield conv_unit(part, part.branch)
        elif isinstance(part, Residual):
            yield Unit(
                part.kind, part, view, branch=part.branch, span=span if part.kind == "attention" else None
            )
