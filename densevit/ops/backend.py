"""The choice between implementations of an operation. It never changes parameters or checkpoint keys."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch

from densevit.errors import UserError, unknown_name

BACKENDS = {
    "auto": "the fastest path built from torch's own kernels",
    "plain": "the definitions, which have second derivatives and can be exported",
    "triton": "our Triton kernels, for the operations that have one",
}

_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_selected = "auto"


def select(name: str) -> None:
    """Chooses the backend for the rest of the process."""
    global _selected
    if name not in BACKENDS:
        raise unknown_name("backend", name, BACKENDS)
    if name == "triton" and find_spec("triton") is None:
        raise UserError("The triton backend needs Triton: run `pip install triton`, or use the auto backend.")
    _selected = name


@contextmanager
def using(name: str) -> Iterator[None]:
    """Chooses the backend for a block of code."""
    previous = _selected
    select(name)
    try:
        yield
    finally:
        select(previous)


def is_plain() -> bool:
    return _selected == "plain"


def is_eager_cpu(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` may take a path tuned for a CPU's libraries and cache."""
    return tensor.is_cpu and not (is_plain() or torch.compiler.is_compiling())


def is_triton(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` is to run its Triton kernel."""
    if _selected == "triton" and not (tensor.is_cuda or _INTERPRETED):
        raise UserError(f"Triton kernels need CUDA tensors, not {tensor.device} ones. Use the auto backend.")
    return _selected == "triton"
