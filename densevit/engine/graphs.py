"""Replays the fixed-size parts of a step as CUDA graphs, through `torch.compile`'s own capture."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from densevit.console import warn
from densevit.engine.compilation import can_compile, compile_method, compiled_parts, inductor_options
from densevit.models.backbones.base import Backbone


def replay_as_graphs(model: nn.Module, training: bool = True) -> bool:
    """Like `compile_model`, for inputs of one size. Returns whether it could.

    The backbone becomes one graph, and each compiled method outside it another. Every new input size is
    compiled and recorded afresh, and keeps its own memory, so a module whose `sizes_vary` is only compiled.
    """
    if not next(model.parameters()).is_cuda:
        warn("CUDA graphs need a CUDA device, so the model runs eagerly.")
        return False
    if not can_compile("cuda"):
        return False
    options = inductor_options(torch.device("cuda"), varying_sizes=False)
    # A whole backbone has hundreds of tiny kernels, such as its weights' casts, which can share launches.
    replayed = options | {"triton.cudagraphs": True, "combo_kernels": True}
    for module, name in replayed_parts(model):
        if getattr(module, "sizes_vary", False):
            compile_method(module, name, training, dynamic=True, options=options)
        else:
            compile_method(module, name, training, finish=_copy_out, dynamic=False, options=replayed)
    model.register_forward_pre_hook(_begin_step)
    return True


def replayed_parts(model: nn.Module) -> list[tuple[nn.Module, str]]:
    backbones = [module for module in model.modules() if isinstance(module, Backbone)]
    inside = {module for backbone in backbones for module in backbone.modules()}
    others = [(module, name) for module, name in compiled_parts(model) if module not in inside]
    return [(backbone, "forward") for backbone in backbones] + others


def _copy_out(result: Any) -> Any:
    """The next replay overwrites a graph's outputs, which logging or a sliding window may still hold.

    Maps that carry a gradient are done with by then.
    """
    return tree_map_only(Tensor, lambda x: x if x.requires_grad and x.ndim > 1 else x.clone(), result)


def _begin_step(model: nn.Module, inputs: Any) -> None:
    if torch.is_grad_enabled():
        for parameter in model.parameters():
            if parameter.grad is not None:  # being accumulated, perhaps in a graph's own memory
                parameter.grad = parameter.grad.clone()
    torch.compiler.cudagraph_mark_step_begin()
