"""Hands a batch from a worker to the training process in few pieces."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor

from densevit.engine.hardware.device import map_tensors


def consolidated(data: Any) -> Any:
    """A copy whose tensors keep their layouts, and lie in one block of memory for each dtype.

    Each block costs a file of shared memory and a connection that passes it on.
    """
    sizes: Counter[torch.dtype] = Counter()

    def count(tensor: Tensor) -> Tensor:
        sizes[tensor.dtype] += tensor.numel()
        return tensor

    def move(tensor: Tensor) -> Tensor:
        sizes[tensor.dtype] -= tensor.numel()
        strides = torch.empty_like(tensor, device="meta").stride()
        return blocks[tensor.dtype].as_strided(tensor.shape, strides, sizes[tensor.dtype]).copy_(tensor)

    map_tensors(count, data)
    blocks = {dtype: torch.empty(size, dtype=dtype) for dtype, size in sizes.items()}
    return map_tensors(move, data)
