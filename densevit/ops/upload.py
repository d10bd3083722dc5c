"""Numbers from the host, as a tensor on a device."""

from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Like `torch.tensor(values, device=device)`, which would wait for the device's queued work."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)
