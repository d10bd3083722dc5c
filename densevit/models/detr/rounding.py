"""When DETR rounds as the original does.

Its logits amplify float32 rounding to several 1e-4. Training and GPUs take the faster order of operations,
and prediction on a CPU the original's, so that released weights can be checked digit by digit.
"""

import torch
from torch import Tensor

from densevit.ops import backend


def as_original(x: Tensor) -> bool:
    return backend.is_plain() or (x.is_cpu and not torch.is_grad_enabled())
