"""BatchNorm's running statistics, which a forward pass changes before anyone knows if it is finite."""

import torch
from torch import Tensor, distributed, nn


class RunningStatistics:
    """Handles all of a model's statistics in a few operations."""

    def __init__(self, model: nn.Module) -> None:
        groups: dict[torch.dtype, list[Tensor]] = {}
        for module in model.modules():
            if getattr(module, "track_running_stats", False):
                for buffer in module.buffers(recurse=False):
                    groups.setdefault(buffer.dtype, []).append(buffer.view(-1))
        self.groups = list(groups.values())

    def read(self) -> list[Tensor]:
        """A copy, as one vector for each dtype."""
        return [torch.cat(group) for group in self.groups]

    def write(self, vectors: list[Tensor]) -> None:
        for group, vector in zip(self.groups, vectors, strict=True):
            torch._foreach_copy_(group, vector.split([len(buffer) for buffer in group]))

    def share(self) -> None:
        """Gives every process those of rank 0, which are the ones that checkpoints hold."""
        vectors = self.read()
        for vector in vectors:
            distributed.broadcast(vector, 0)
        self.write(vectors)
