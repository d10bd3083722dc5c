"""Where a model runs, at which precision, and how batches get there."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from mmengine.structures import BaseDataElement
from torch import Tensor, nn

from densevit.errors import UserError, unknown_name
from densevit.mmcv_ops import is_compiled

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Others, such as mmcv's standardised and masked convolutions, may view their weights as NCHW.
PLAIN_CONVOLUTIONS = ("torch.", "densevit.", "mmcv.cnn.bricks.wrappers")

Model = TypeVar("Model", bound=nn.Module)


def choose_device(name: str = "auto") -> torch.device:
    """This process's GPU if there is one, else the CPU; or the device of that name."""
    try:
        device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    except RuntimeError as error:
        raise UserError(f"Unknown device {name!r}. Choose from: auto, cpu, cuda, cuda:N.") from error
    if device.type == "cpu":
        return device
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise UserError(
            f"Cannot run on {name}: densevit uses the CPU or CUDA, and torch sees "
            f"{torch.cuda.device_count()} CUDA devices. Use --device cpu, or run `densevit doctor`."
        )
    if device.index is not None:
        torch.cuda.set_device(device)
    return torch.device("cuda", torch.cuda.current_device())


def choose_precision(name: str, device: torch.device, training: bool = False) -> str:
    """A key of DTYPES.

    "auto" is bf16 for training on a GPU that has it, else fp32, so that scores compare with published ones.
    "mixed" is bf16, or fp16 on a GPU without it.
    """
    has_bf16 = device.type == "cpu" or torch.cuda.is_bf16_supported(including_emulation=False)
    if name == "auto":
        return "bf16" if training and device.type == "cuda" and has_bf16 else "fp32"
    if name == "mixed":
        return "bf16" if has_bf16 else "fp16"
    if name not in DTYPES:
        raise unknown_name("precision", name, ["auto", *DTYPES])
    if name == "bf16" and not has_bf16:
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Use --precision fp16 or fp32.")
    return name


def autocast(device: torch.device, precision: str) -> torch.autocast:
    """The context for a forward pass at a precision from `choose_precision`."""
    if precision == "fp32":
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, DTYPES[precision])


def to_device(model: Model, device: torch.device) -> Model:
    """Moves a model to `device`, with its convolutions channels-last."""
    model.to(device)
    if not _needs_nchw(model):
        for module in model.modules():
            is_plain = type(module).__module__.startswith(PLAIN_CONVOLUTIONS)
            if is_plain and isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
                module.weight.data = module.weight.data.contiguous(memory_format=torch.channels_last)
    return model


def _needs_nchw(model: nn.Module) -> bool:
    """Compiled mmcv kernels, such as RoIAlign, read their input as NCHW whatever its strides."""
    return is_compiled() and any(type(module).__module__.startswith("mmcv.ops") for module in model.modules())


def send(batch: Any, device: torch.device) -> Any:
    """A batch on `device`. If it is pinned, the host does not wait for the copy."""
    return map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)


def map_tensors(function: Callable[[Tensor], Tensor], data: Any) -> Any:
    """A copy of nested containers and data samples, with `function` applied to each tensor."""
    if isinstance(data, Tensor):
        return function(data)
    if isinstance(data, BaseDataElement):
        copy = type(data)()
        for key, value in data.metainfo_items():  # `new` would copy each value deeply
            copy.set_field(value, key, field_type="metainfo")
        copy.set_data({key: map_tensors(function, value) for key, value in data.items()})
        return copy
    if isinstance(data, dict):
        return {key: map_tensors(function, value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return type(data)(map_tensors(function, value) for value in data)
    if isinstance(getattr(data, "tensor", None), Tensor):  # mmdet's boxes
        return type(data)(function(data.tensor), clone=False)
    return data
