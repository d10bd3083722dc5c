"""Trading a little recomputation for the memory of saved activations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from densevit.ops import backend


def recompute(function: Callable[..., Any], *inputs: Any, cheap: bool = False) -> Any:
    """Calls `function` and keeps only `inputs`: the backward pass runs it again, bar BatchNorm's update.

    A `cheap` function is a few light steps and then a matrix product, and is recomputed only when memory
    counts. The product is not repeated, since torch stops once it has the last step's operands.
    """
    if not torch.is_grad_enabled() or (cheap and not backend.saves_memory(inputs[0])):
        return function(*inputs)
    parts = function.modules() if isinstance(function, nn.Module) else ()
    norms = [norm for norm in parts if isinstance(norm, _BatchNorm) and norm.training]
    if not norms or torch.compiler.is_compiling():  # the compiler applies each update once by itself
        return checkpoint(function, *inputs, use_reentrant=False)
    return checkpoint(
        function, *inputs, use_reentrant=False, context_fn=lambda: (nullcontext(), _scratch_statistics(norms))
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
