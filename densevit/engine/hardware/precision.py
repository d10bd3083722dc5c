"""A run's precision, given what its config asks for and what its model can bear."""

import torch
from mmengine import Config
from torch import nn

from densevit.console import say, warn
from densevit.engine.hardware.device import choose_precision

# These hold anchors, RoIs or sampling points in the features' type, and near x = 1000 bf16 has steps of 4.
_ROUNDING_BOXES = (
    "mmdet.models.dense_heads",
    "mmdet.models.roi_heads.roi_extractors",
    "mmcv.ops.multi_scale_deform_attn",
)


def precision_for(model: nn.Module, config: Config, name: str, device: torch.device, training: bool) -> str:
    """`name` is as for `choose_precision`."""
    optim_wrapper = config.get("optim_wrapper") or {}
    asks_for_amp = optim_wrapper.get("type") == "AmpOptimWrapper"
    if name == "auto" and training and device.type == "cuda" and asks_for_amp:
        name = "fp16" if optim_wrapper.get("dtype") == "float16" else "mixed"
    if name == "auto" and training and device.type == "cpu" and getattr(model, "cpu_bf16", False):
        name = "bf16" if torch.cpu._is_avx512_bf16_supported() else name
    precision = choose_precision(name, device, training)
    rounding = [type(part) for part in model.modules() if type(part).__module__.startswith(_ROUNDING_BOXES)]
    if precision != "bf16" or not rounding:
        return precision
    fault = f"{rounding[0].__name__} rounds positions by several pixels in bf16"
    if name == "bf16":
        warn(f"{fault}. Use --precision fp16.")
        return precision
    precision = "fp16" if name == "mixed" else "fp32"
    say(f"{fault}, so this run uses {precision}.")
    return precision
