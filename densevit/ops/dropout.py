"""Dropout. On a CPU, torch takes four times as long to draw a mask as NumPy takes to draw its bits."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from densevit.ops import backend

LEAST_ELEMENTS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """The mask follows from torch's generator, so seeds, resuming and recomputing all repeat it."""
    if not (backend.is_eager_cpu(x) and 0 < rate < 1 and x.numel() >= LEAST_ELEMENTS):
        return F.dropout(x, rate)
    seed = torch.randint(2**62, (1,)).numpy()
    lots = np.random.SFC64(seed).random_raw((x.numel() + 1) // 2).view(np.uint32)[: x.numel()]
    kept = torch.from_numpy((lots >= int(rate * 2**32)).view(np.uint8)).view(x.shape)
    return x * kept.to(x.dtype).div_(1 - rate)
