"""Hands a batch from a worker to the training process in few pieces."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from densevit.engine.hardware.device import map_tensors


def consolidated(data: Any) -> Any:
    """A copy whose tensors keep their layouts, and lie in one block of shared memory for each dtype.

    Each block costs a file, and a connection that passes it on.
    """
    groups: dict[torch.dtype, list[Tensor]] = defaultdict(list)

    def alias(tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided or not tensor.is_cpu:
            return tensor
        groups[tensor.dtype].append(tensor.detach())
        return groups[tensor.dtype][-1]

    copy = map_tensors(alias, data)
    for dtype, tensors in groups.items():
        # As torch's own collation allocates. `share_memory_` would copy the block once more.
        block = torch.UntypedStorage._new_shared(max(1, sum(map(Tensor.numel, tensors))) * dtype.itemsize)
        offset = 0
        for tensor in tensors:
            values, strides = tensor.detach(), torch.empty_like(tensor, device="meta").stride()
            tensor.set_(block, offset, tensor.shape, strides).copy_(values)
            offset += tensor.numel()
    return copy
