"""The work that a run repeats, and the ways in which it can be done."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from densevit.engine.batches.order import reseed
from densevit.engine.compilation import compile_model, compiled_parts
from densevit.engine.graphs import replay_as_graphs, replayed_parts
from densevit.engine.hardware.device import autocast, send
from densevit.ops import backend

FP16_LOSS_SCALE = 16.0


def training_loss(model: Any, batch: Any) -> Tensor:
    return model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))[0]


def predictions(model: Any, batch: Any) -> Any:
    return model.test_step(batch)


@dataclass
class Workload:
    """A model's passes over batches like those of a run.

    Args:
        forward: Takes the model and a batch on its device. In training it returns the loss. It is pickled.
        load: Gives some collated batches. It is called only for work that has no verdict yet.
        settings: Whatever else decides the shapes, as text. Work with other settings is tried afresh.
    """

    model: nn.Module
    forward: Callable[[Any, Any], Any]
    load: Callable[[], list[Any]]
    precision: str
    training: bool
    varying_sizes: bool
    settings: str = ""
    compiler: Any = field(default="inductor", kw_only=True)

    @cached_property
    def batches(self) -> list[Any]:
        return self.load()

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def title(self) -> str:
        names = (type(part).__name__ for part in (getattr(self.model, "backbone", None), self.model) if part)
        return f"{' '.join(names)}, {'training' if self.training else 'prediction'} in {self.precision}"

    def copy(self) -> "Workload":
        """With the batches loaded, and an eager model of its own, whose statistics a pass may change."""
        model = deepcopy(self.model).train(self.training)
        for module in model.modules():
            for name, value in list(vars(module).items()):
                if isinstance(value, MethodType) and value.__self__ is module and hasattr(type(module), name):
                    delattr(module, name)
        return replace(self, model=model, load=self.batches.copy)

    def run(self, number: int = 0) -> None:
        """The pass over one of the batches, with random numbers that depend on `number` alone."""
        reseed(number)
        torch.cuda.manual_seed(number)
        batch = send(self.batches[number % len(self.batches)], self.device)
        with torch.set_grad_enabled(self.training), autocast(self.device, self.precision):
            result = self.forward(self.model, batch)
        if self.training:
            (result * (FP16_LOSS_SCALE if self.precision == "fp16" else 1)).backward()


@dataclass(frozen=True)
class FastPath:
    """The operations that run their kernels, and "off", "blocks" or "graphs"."""

    kernels: tuple[str, ...] = ()
    compilation: str = "off"
    short_of_memory: bool = False

    @classmethod
    def forced(cls, compilation: str) -> "FastPath":
        """What runs without a trial."""
        return cls(compilation="off" if compilation == "auto" else compilation)

    def active(self) -> AbstractContextManager[None]:
        """The context in which the model is to be called."""
        return backend.tuned(self.kernels, self.short_of_memory)

    def compile(self, work: Workload) -> bool:
        """Compiles the model in place. Returns whether there was anything to do, and the host could."""
        if self.compilation == "graphs":
            return replay_as_graphs(work.model, work.training)
        blocks = self.compilation == "blocks"
        return blocks and compile_model(work.model, work.varying_sizes, work.training, work.compiler)

    def parts(self, model: nn.Module) -> list[tuple[nn.Module, str]]:
        """The methods that `compile` replaces."""
        return list((replayed_parts if self.compilation == "graphs" else compiled_parts)(model))

    def __str__(self) -> str:
        """The name of its verdict."""
        name = {"off": "eager", "blocks": "compiled blocks", "graphs": "CUDA graphs"}[self.compilation]
        extras = [*self.kernels, *["recomputation"] * self.short_of_memory]
        return f"{name} with {', '.join(extras)}" if extras else name
