"""The rate of one large matrix product, which no model exceeds by much."""

import torch
from torch.nn import functional as F

from densevit.benchmark.setting import Setting
from densevit.engine.hardware.device import DTYPES
from densevit.engine.hardware.timing import time_alternately


def matmul_ceiling(setting: Setting) -> float:
    """MACs a second. On some CPUs the product is much faster as a 1x1 convolution, so both are tried."""
    side = 64 if setting.small else 8192 if setting.on_gpu else 2048
    a, b = torch.randn(2, side, side, device=setting.device, dtype=DTYPES[setting.precision])
    image, weight = a.view(1, side // 8, 8, side).permute(0, 3, 1, 2), b[..., None, None]
    works = {"matmul": lambda: F.linear(a, b), "convolution": lambda: F.conv2d(image, weight)}
    timings = time_alternately(works, setting.device, repeats=7, warmup=2)
    return side**3 / min(timing.median for timing in timings.values())
