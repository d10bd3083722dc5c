"""Runs one operation's kernel beside its definition and its torch path, on the calls that a pass makes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from densevit.engine.acceleration.verdicts import Verdict
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.engine.hardware.device import DTYPES, autocast
from densevit.engine.hardware.timing import time_alternately
from densevit.ops import backend

# A kernel may be this many times as far from the definition as the torch path is, plus some roundings.
SLACK = 3
ROUNDING = {
    "fp32": 2e-4,
    "fp16": 4 * torch.finfo(torch.float16).eps,
    "bf16": 2 * torch.finfo(torch.bfloat16).eps,
}
REPEATS = 7


@dataclass
class _Call:
    operation: Callable
    arguments: tuple
    precision: str
    count: int = 0

    def results(self, name: str, kernels: tuple[str, ...] = (), exact: bool = False) -> list[Tensor]:
        """The outputs and, in a seeded direction, the gradients."""
        arguments = tree_map_only(Tensor, lambda x: _copy(x, exact), self.arguments)
        leaves = [x for x in _tensors(arguments) if x.requires_grad]
        device = _tensors(arguments)[0].device
        with backend.using(name), backend.tuned(kernels), torch.set_grad_enabled(bool(leaves)):
            with autocast(device, "fp32" if exact else self.precision):
                outputs = _tensors(self.operation(*arguments))
            if not (smooth := [x for x in outputs if x.requires_grad]):
                return outputs
            random = torch.Generator(device).manual_seed(0)
            # Rounded first, so that every type is given the same direction.
            directions = [
                torch.randn(x.shape, generator=random, device=device).to(DTYPES[self.precision]).to(x.dtype)
                for x in smooth
            ]
            return [*outputs, *torch.autograd.grad(smooth, leaves, directions, materialize_grads=True)]


def try_kernel(work: Workload, baseline: FastPath, name: str) -> Verdict:
    calls = _calls(work, baseline, name)
    if not calls:
        return Verdict("was not called", lasting=False)
    seconds = baseline_seconds = 0.0
    for call in calls:
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            defined = call.results("plain", exact=True)
        allowed = [
            SLACK * error + ROUNDING[work.precision] for error in _errors(call.results("torch"), defined)
        ]
        for error, most in zip(_errors(call.results("auto", (name,)), defined), allowed, strict=True):
            if not error <= most:
                return Verdict(f"differs from its definition by {error:.2g}, where {most:.2g} is allowed")
        del defined
        works = dict(ours=lambda c=call: c.results("auto", (name,)), torch=lambda c=call: c.results("torch"))
        timings = time_alternately(works, work.device, REPEATS)
        seconds += call.count * timings["ours"].median
        baseline_seconds += call.count * timings["torch"].median
    slower = f"is slower, at {seconds / baseline_seconds:.1f} times the torch path's time"
    return Verdict(None if seconds < baseline_seconds else slower, seconds, baseline_seconds)


def _calls(work: Workload, baseline: FastPath, name: str) -> list[_Call]:
    """One real call for each combination of shapes, types and options."""
    calls: dict[str, _Call] = {}

    def listen(operation: Callable, arguments: tuple) -> None:
        if operation.__name__ == name and torch._C._current_autograd_node() is None:  # not a recomputation
            key = repr(tree_map_only(Tensor, lambda x: (x.shape, x.dtype, x.requires_grad), arguments))
            if key not in calls:
                precision = work.precision if torch.is_autocast_enabled(work.device.type) else "fp32"
                calls[key] = _Call(operation, tree_map_only(Tensor, _copy, arguments), precision)
            calls[key].count += 1

    with baseline.active(), backend.listening(listen):
        work.run()
    work.model.zero_grad()
    return list(calls.values())


def _copy(x: Tensor, widen: bool = False) -> Tensor:
    """An operation may overwrite its input."""
    dtype = torch.promote_types(x.dtype, torch.float32) if widen and x.is_floating_point() else x.dtype
    return x.detach().to(dtype, copy=True).requires_grad_(x.requires_grad and torch.is_grad_enabled())


def _errors(results: list[Tensor], defined: list[Tensor]) -> list[float]:
    """Relative L2 errors. For labels and flags, the share that differs."""

    def error(x: Tensor, exact: Tensor) -> Tensor:
        if not exact.is_floating_point():
            return (x != exact).sum() / max(exact.numel(), 1)
        return (x.detach().to(exact.dtype) - exact.detach()).norm() / exact.detach().norm().clamp(min=1e-20)

    pairs = zip(results, defined, strict=True)
    return [error(x, exact).item() if x.shape == exact.shape else torch.inf for x, exact in pairs]


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]
