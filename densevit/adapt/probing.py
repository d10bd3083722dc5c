"""Finds the channels and strides of a model's parts by running them without weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.registry import MODELS, DefaultScope
from torch import nn
from torch.overrides import TorchFunctionMode

from densevit.checkpoints.bands import bands_of

SIDE = 512


class Level(NamedTuple):
    channels: int
    stride: int


class MetaInit(TorchFunctionMode):
    """Modules built under it have meta weights, so building is quick and takes no memory.

    Unlike `torch.device("meta")`, it leaves the small tensors that constructors read their numbers from.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.empty:
            kwargs["device"] = "meta"
        elif getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return function(*args, **kwargs)


def build_on_meta(part: Any, scope: str | None) -> nn.Module:
    with DefaultScope.overwrite_default_scope(scope), MetaInit():
        return MODELS.build(part).to("meta")


def output_levels(part: nn.Module, inputs: Sequence[Level] | None = None, side: int = SIDE) -> list[Level]:
    """What a weightless backbone gives for an image, or a neck for maps of these levels."""
    blanks = [
        torch.empty(1, channels, side // stride, side // stride, device="meta")
        for channels, stride in inputs or [Level(bands_of(part), 1)]
    ]
    part.eval()
    with torch.no_grad():
        maps = part(blanks if inputs else blanks[0])
    if isinstance(maps, torch.Tensor) or not all(isinstance(x, torch.Tensor) for x in maps):
        raise TypeError("it does not return a sequence of maps")
    return [Level(x.shape[1], 2 ** round(math.log2(side / x.shape[2]))) for x in maps]
