"""The choice between implementations of an operation. It never changes parameters or checkpoint keys."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from densevit.errors import UserError, unknown_name

BACKENDS = {
    "auto": "the Triton kernels that have proved themselves on this card, and otherwise the torch paths",
    "torch": "the fastest paths built from torch's own kernels",
    "plain": "the definitions, which have second derivatives and can be exported",
    "triton": "all our Triton kernels, untried",
}

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# Globals, which compiled code checks and the threads of a backward pass see.
_selected = "auto"
_proven: tuple[str, ...] = ()
_short_of_memory = False
_listener: Callable[[Callable, tuple], None] | None = None


def select(name: str) -> None:
    """Chooses the backend for the rest of the process."""
    global _selected
    if name not in BACKENDS:
        raise unknown_name("backend", name, BACKENDS)
    if name == "triton" and find_spec("triton") is None:
        raise UserError("The triton backend needs Triton: run `pip install triton`, or use the auto backend.")
    _selected = name


def selected() -> str:
    return _selected


@contextmanager
def using(name: str) -> Iterator[None]:
    """Chooses the backend for a block of code."""
    with _setting(_selected=_selected):
        select(name)
        yield


def tuned(kernels: tuple[str, ...] = (), short_of_memory: bool = False) -> Any:
    """A context in which "auto" runs the kernels of the named operations, and a GPU may save memory."""
    return _setting(_proven=kernels, _short_of_memory=short_of_memory)


def listening(listener: Callable[[Callable, tuple], None]) -> Any:
    """A context in which `listener` is shown each call of an operation that has a kernel."""
    return _setting(_listener=listener)


@contextmanager
def _setting(**values: Any) -> Iterator[None]:
    previous = {name: globals()[name] for name in values}
    globals().update(values)
    try:
        yield
    finally:
        globals().update(previous)


def is_plain() -> bool:
    return _selected == "plain"


def is_exporting() -> bool:
    """Whether the definitions are being traced, bar those that have a form in `ops.onnx`."""
    return is_plain() and torch.jit.is_tracing()


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` may take a path from `ops.cpu`. Those do not suit torch.func."""
    if not tensor.is_cpu or is_plain() or torch.compiler.is_compiling():
        return False
    return not torch._C._are_functorch_transforms_active()


def saves_memory(tensor: torch.Tensor) -> bool:
    """Whether cheap steps are to be recomputed. A CPU loses no time by it, as it touches less memory."""
    return _short_of_memory or is_eager_cpu(tensor)


def uses_kernel(operation: Callable, *arguments: Any) -> bool:
    """Whether this call of a public operation is to run its Triton kernel. Give it all the arguments."""
    if _listener is not None:
        _listener(operation, arguments)
    if _selected != "triton":
        return _selected == "auto" and operation.__name__ in _proven
    device = tree_leaves(arguments)[0].device
    if device.type != "cuda" and not _INTERPRETED:
        raise UserError(f"Triton kernels need CUDA tensors, not {device} ones. Use the auto backend.")
    return True
