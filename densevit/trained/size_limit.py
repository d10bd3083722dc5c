"""Stops the building of a model that its weights could not come near to filling."""

from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from densevit.checkpoints.reading import Source, State
from densevit.errors import UserError

# A file may rightly lack heads, a teacher, and what a constructor computes.
TIMES_THE_FILE, SPARE_VALUES = 4, 100_000_000
LEAST_VALUES = 10_000  # a small tensor takes as long to make, with its module
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.arange, torch.linspace)


class SizeLimit(TorchFunctionMode):
    """Counts the values of each new tensor before it is made."""

    def __init__(self, weights: State, source: Source) -> None:
        super().__init__()
        self.source, self.held = source, sum(tensor.numel() for tensor in weights.values())
        self.left = TIMES_THE_FILE * (self.held + LEAST_VALUES * len(weights)) + SPARE_VALUES

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _FACTORIES:
            self.left -= LEAST_VALUES + prod(max(n, 1) for n in tree_leaves(args) if isinstance(n, int))
            if self.left < 0:
                raise UserError(
                    f"The weights in {self.source} do not fit: they hold {self.held:,} values, and the "
                    "config describes a far larger model. Use the config they were trained with."
                )
        return function(*args, **kwargs or {})
