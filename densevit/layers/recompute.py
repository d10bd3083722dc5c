"""Trading a little recomputation for the memory of saved activations."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from densevit.ops import backend


def lean(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Calls cheap steps that end in a matmul or a convolution, and keeps only `inputs` for the backward pass.

    That pass repeats the cheap steps alone: torch stops recomputing once it has the last step's operands.
    The steps must neither draw random numbers nor update BatchNorm.
    """
    if backend.is_plain() or not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def recompute(module: nn.Module, *inputs: Any) -> Any:
    """Calls `module` and keeps no activations: the backward pass runs it again, bar BatchNorm's update."""
    norms = [norm for norm in module.modules() if isinstance(norm, _BatchNorm) and norm.training]
    if not norms or torch.compiler.is_compiling():  # the compiler applies each update once by itself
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
