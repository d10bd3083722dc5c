"""Runs compiled passes beside eager ones, and compares each part's outputs and all gradients.

Rounding alone can change a detector's proposals or DETR's matching, and with them every gradient. So in the
eager passes each part's output is compared with the compiled one, and then takes its values.

How far rounding carries through a model differs widely. The yardstick is a third run, whose weights are moved
by about one rounding.
"""

import gc
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from densevit.engine import compilation
from densevit.engine.acceleration.measuring import measure
from densevit.engine.acceleration.verdicts import Verdict
from densevit.engine.acceleration.workload import FastPath, Workload

WARMUP, REPEATS = 3, 5
# Two passes, since accumulating is where a replay would overwrite gradients. Neither is the last to warm up.
COMPARED = (WARMUP, WARMUP + 1)
ROUNDING = {"fp32": 2**-10, "fp16": 2**-10, "bf16": 2**-7}  # float32 convolutions run in TF32
SLACK = 4
LEAST_GAIN = 1.05

Results = list[tuple[str, Tensor]]  # on the host


def try_compiled(work: Workload, baseline: FastPath, path: FastPath) -> Verdict:
    with baseline.active():
        eager = measure(work.copy(), 1, REPEATS)
    fast = work.copy()
    if not path.compile(fast):
        return Verdict("this host cannot compile")
    watcher = _Watcher(fast, path)
    with path.active():
        verdict = replace(measure(fast, WARMUP, REPEATS), baseline_seconds=eager.seconds)
        if path.compilation == "graphs" and compilation.failed:  # compiled blocks may do better than the rest
            return Verdict(f"{next(iter(compilation.failed)).__qualname__} does not compile")
        fast.model.load_state_dict(work.model.state_dict())  # as it was before statistics were updated
        results = watcher.results()
    del fast, watcher
    torch.compiler.reset()  # these two free the graphs' memory
    gc.collect()

    nudged = work.copy()
    for parameter in nudged.model.parameters():
        parameter.data *= 1 + ROUNDING[work.precision] * torch.randn_like(parameter)
    with baseline.active():
        expected, yardstick = (_Watcher(each, path).results(results) for each in (work.copy(), nudged))
    if mismatch := _mismatch(results, expected, yardstick, ROUNDING[work.precision]):
        return replace(verdict, failure=mismatch)
    if verdict.seconds * LEAST_GAIN > eager.seconds:
        return replace(verdict, failure=f"is no faster, at {verdict.seconds / eager.seconds:.2f} of the time")
    return verdict


class _Watcher:
    """Stands around each part that `path` compiles."""

    def __init__(self, work: Workload, path: FastPath) -> None:
        self.work = work
        self.seen: Results | None = None
        self.given: Iterator[tuple[str, Tensor]] | None = None
        self.inside = False
        names = {module: name for name, module in work.model.named_modules()}
        for module, method in path.parts(work.model):
            setattr(module, method, self._around(getattr(module, method), f"{names[module]}.{method}"))

    def results(self, given: Results | None = None) -> Results:
        """The parts' outputs, the gradients and the buffers. The parts pass on the values of `given`."""
        model, self.given = self.work.model, None if given is None else iter(given)
        seen: Results = []
        self.seen = seen
        for number in COMPARED:
            self.work.run(number)
        gradients = {f"{name}.grad": p.grad for name, p in model.named_parameters() if p.grad is not None}
        kept = gradients | dict(model.named_buffers())
        return seen + [(name, _to_host(x)) for name, x in kept.items()]

    def _around(self, method: Callable, name: str) -> Callable:
        def watched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():  # one part calls another
                return method(*args, **kwargs)
            if self.seen is None or self.inside or torch._C._current_autograd_node() is not None:
                return method(*args, **kwargs)
            self.inside = True
            result = method(*args, **kwargs)
            self.inside = False
            return tree_map_only(Tensor, lambda x: self._note(name, x), result)

        return watched

    def _note(self, name: str, x: Tensor) -> Tensor:
        assert self.seen is not None
        self.seen.append((name, _to_host(x)))
        if self.given is None:
            return x
        value = torch.empty_like(x).copy_(next(self.given)[1])
        return value + (x - x.detach()) if x.requires_grad else value


def _to_host(x: Tensor) -> Tensor:
    return x.detach().to("cpu", copy=True)


def _mismatch(results: Results, expected: Results, yardstick: Results, rounding: float) -> str | None:
    if [name for name, _ in results] != [name for name, _ in expected]:
        return "gives other outputs or gradients than eager code"
    rows = [
        (name, _distance(ours, exact), _distance(nudged, exact), _distance(torch.zeros_like(exact), exact))
        for (name, ours), (_, exact), (_, nudged) in zip(results, expected, yardstick, strict=True)
    ]
    # A small tensor may by chance hardly feel the nudge, and a gradient that should be zero is all rounding.
    usual = max(median([noise / size for *_, noise, size in rows if size] or [0]), rounding)
    least = rounding * median([size for name, *_, size in rows if name.endswith(".grad")] or [0])
    for name, error, noise, size in rows:
        if not error <= SLACK * max(noise, usual * size, least * name.endswith(".grad")):
            return f"differs from eager code by {error / max(size, 1e-20):.2g} in {name}"
    return None


def _distance(x: Tensor, exact: Tensor) -> float:
    """Equal infinities, as in a mask, do not differ."""
    return (
        (x.float() - exact.float())
        .where(x != exact, 0)
        .nan_to_num(torch.nan, 1e30, 1e30)
        .double()
        .norm()
        .item()
    )
