"""Brings each step's log values to the host without stalling the device."""

from collections import deque

import torch
from torch import Tensor


class DelayedScalars:
    """Hands values back `delay` steps later, when a GPU has finished them and still has work queued.

    The delay is fixed, so that every process learns of a skipped step or a stop at the same step.
    """

    def __init__(self, delay: int) -> None:
        self.delay = delay
        self.pending: deque[tuple[list[str], Tensor, torch.cuda.Event | None]] = deque()

    def exchange(self, values: dict[str, Tensor], flush: bool = False) -> list[dict[str, float]]:
        """Takes a step's values, and returns those that are due, oldest first: all of them on `flush`."""
        device = values["loss"].device
        row = torch.stack([value.to(device, non_blocking=True).float() for value in values.values()])
        copy = row.to("cpu", non_blocking=True)  # torch pins the target of such a copy
        copied = torch.cuda.current_stream().record_event() if row.is_cuda else None
        self.pending.append((list(values), copy, copied))
        return [self._oldest() for _ in range(len(self.pending) - (0 if flush else self.delay))]

    def _oldest(self) -> dict[str, float]:
        names, copy, copied = self.pending.popleft()
        if copied:
            copied.synchronize()
        return dict(zip(names, copy.tolist(), strict=True))
