"""Chooses the fast paths of prediction, from the batches that come."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from densevit.console import say
from densevit.engine.acceleration.prover import Prover, check_compilation, has_trials
from densevit.engine.acceleration.workload import FastPath, Workload, predictions
from densevit.engine.hardware.device import map_tensors
from densevit.runtimes.graph import Graph


class Accelerator:
    """Call the model inside `running`.

    Args:
        batches: How many will come. All processes of a run then decide together, at the first. If it is not
            known, as many are expected as have come so far, and the choice is reviewed as that doubles.
        forward: As for `Workload`.
    """

    def __init__(
        self,
        model: nn.Module,
        precision: str,
        compilation: str,
        varying_sizes: bool,
        batches: int | None = None,
        forward: Callable[[Any, Any], Any] = predictions,
    ) -> None:
        check_compilation(compilation, varying_sizes)
        in_torch = not any(isinstance(part, Graph) for part in model.modules())
        compilation = compilation if in_torch else "off"
        self.work = Workload(model, forward, list, precision, False, varying_sizes)
        self.compilation, self.batches = compilation, batches
        self.path = FastPath.forced(compilation)
        self.tries = in_torch and has_trials(self.work.device, compilation)
        self.count, self.seconds = 0, 0.0
        self.sizes: set[str] = set()  # those of the batches so far
        self.compiled_sizes: str | None = None  # set if the compiled code takes no others
        if not self.tries:
            self.path.compile(self.work)

    @contextmanager
    def running(self, batch: Any) -> Iterator[None]:
        """`batch` is collated, and on the host."""
        untried = self.tries and self._is_untried(batch)
        with self.path.active(), torch.compiler.set_stance("force_eager") if untried else nullcontext():
            yield

    def _is_untried(self, batch: Any) -> bool:
        """Whether compiled code is tied to other sizes. The choice is first reviewed, if that is due."""
        sizes = str([tuple(image.shape) for image in tree_leaves(batch["inputs"])])
        self.count += 1
        self.sizes.add(sizes)
        doubled = self.batches is None and self.count.bit_count() == 1 and self.path.compilation == "off"
        if self.count == 1 or (doubled and self.compilation == "auto"):
            self._review(batch, sizes)
        return self.compiled_sizes not in (None, sizes)

    def _review(self, batch: Any, sizes: str) -> None:
        first, old = self.count == 1, self.work
        varying = old.varying_sizes if first else len(self.sizes) > 1
        batches = [batch, batch | {"inputs": map_tensors(lambda image: image.flip(-1), batch["inputs"])}]
        settings = "" if varying else sizes
        work = Workload(old.model, old.forward, batches.copy, old.precision, False, varying, settings)
        prover = Prover(work, together=self.batches is not None)
        path: FastPath | None
        if first:
            path = prover.choose(self.compilation, self.batches or 1, FastPath())
            self.seconds = prover.eager().seconds
        elif not (path := prover.compiled(self.path, self.path, self.count, self.seconds)):
            return
        say(prover.describe(path))
        self.path = path
        if path.compile(work) and not varying:
            self.compiled_sizes = sizes
