"""Finds the channels and strides of a model's parts by running them without weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from mmengine.registry import MODELS, DefaultScope
from torch import nn
from torch.overrides import TorchFunctionMode

SIDE = 512


class Level(NamedTuple):
    channels: int
    stride: int


class Weightless(TorchFunctionMode):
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


def build_weightless(part: Any, scope: str | None) -> nn.Module:
    with DefaultScope.overwrite_default_scope(scope), Weightless():
        return MODELS.build(part).to("meta")


def output_levels(part: nn.Module, inputs: Sequence[Level] | None = None) -> list[Level]:
    """What a weightless backbone gives for an image, or a neck for maps of these levels."""
    part.eval()
    with torch.no_grad():
        maps = part(_blank(Level(3, 1)) if inputs is None else [_blank(level) for level in inputs])
    maps = [maps] if isinstance(maps, torch.Tensor) else maps
    return [Level(x.shape[1], 2 ** round(math.log2(SIDE / x.shape[2]))) for x in maps]


def _blank(level: Level) -> torch.Tensor:
    return torch.empty(1, level.channels, SIDE // level.stride, SIDE // level.stride, device="meta")
