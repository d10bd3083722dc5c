"""Streams the units' feature maps. Each is reduced as it appears, so none outlives its forward pass."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from densevit.analysis.common import NotApplicable, Result, backbone_of, units_of, working_copy
from densevit.layers.units import Unit


class Meter(ABC):
    """Reduces each unit's features. By default it averages measures that have one row for each image."""

    def __init__(self) -> None:
        self.sums: dict[int, Tensor] = {}
        self.count = 0

    @abstractmethod
    def measure(self, maps: Tensor) -> Tensor:
        """Something small, from one unit's B x C x H x W features."""

    def add(self, values: Sequence[Tensor]) -> None:
        """Takes in one batch's measures, by unit."""
        for index, rows in enumerate(values):
            self.sums[index] = rows.double().sum(0) + self.sums.get(index, 0)
        self.count += len(values[0])

    def means(self) -> list[Any]:
        return [(total / self.count).tolist() for total in self.sums.values()]

    @abstractmethod
    def result(self, units: list[Result]) -> Result: ...

    def observe(self, model: nn.Module, batches: Iterable[Tensor]) -> Result:
        """The result over batches of normalised images."""
        extractor = FeatureExtractor(model)
        for images in batches:
            extractor.feed(images, [self])
        return self.result(extractor.described())


class FeatureExtractor:
    """A copy of a model's backbone that shows its features. `seen` describes the units that have run."""

    def __init__(self, model: nn.Module) -> None:
        self.backbone = working_copy(backbone_of(model))
        self.units = units_of(self.backbone)
        self.seen: dict[Unit, Result] = {}

    @torch.no_grad()
    def visit(self, images: Tensor, look: Callable[[Unit, Tensor], Any]) -> dict[Unit, Any]:
        """What `look` makes of each unit's map. Stages after the last output do not run."""
        found = {}

        def hook(unit: Unit, module: nn.Module, inputs: Any, output: Any = None) -> None:
            x = inputs[0] if unit.at_input else output
            maps = unit.view(x if unit.path is None else x[..., unit.path, :], images.shape[2:])
            self.seen[unit] = dict(self.units[unit], size=list(maps.shape[2:]))
            found[unit] = look(unit, maps.to(torch.promote_types(maps.dtype, torch.float32)))

        with ExitStack() as hooks:
            for unit in self.units:
                module = unit.module
                add = module.register_forward_pre_hook if unit.at_input else module.register_forward_hook
                hooks.enter_context(add(partial(hook, unit)))
            self.backbone(images.to(next(self.backbone.parameters()).device))
        return {unit: found[unit] for unit in self.units if unit in found}

    def feed(self, images: Tensor, meters: Sequence[Meter]) -> None:
        """One forward pass serves all meters."""
        found = self.visit(images, lambda unit, maps: [meter.measure(maps) for meter in meters])
        for meter, values in zip(meters, zip(*found.values(), strict=True), strict=True):
            meter.add(values)

    def described(self) -> list[Result]:
        if not self.seen:
            raise NotApplicable("There are no images.")
        return [self.seen[unit] for unit in self.units if unit in self.seen]
