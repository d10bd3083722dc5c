"""Activation checkpointing that updates BatchNorm once."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint


def recompute(module: nn.Module, *inputs: Any) -> Any:
    """Calls `module` without keeping its activations; the backward pass runs it again."""
    norms = [norm for norm in module.modules() if isinstance(norm, _BatchNorm) and norm.training]
    if not norms:
        return checkpoint(module, *inputs, use_reentrant=False)
    return checkpoint(
        module, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _scratch_statistics(norms))
    )


@contextmanager
def _scratch_statistics(norms: list[_BatchNorm]) -> Iterator[None]:
    """Lets the second pass update copies of the running statistics."""
    originals = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers()]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)
