"""Half-precision inputs are computed in float32, since they hold positions or probabilities."""

import torch
from torch import Tensor


def precise(*tensors: Tensor) -> list[Tensor]:
    """The tensors in one type: float64 if any has it, else float32."""
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.to(dtype) for tensor in tensors]


def without_autocast(tensor: Tensor) -> torch.autocast:
    """A context in which products on this tensor's device keep their type."""
    return torch.autocast("cuda" if tensor.is_cuda else "cpu", enabled=False)
