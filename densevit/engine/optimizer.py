"""Builds a config's optimiser in its fast form, and saves its state by parameter name."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import torch
from mmengine.optim import OptimWrapper, build_optim_wrapper
from mmengine.registry import OPTIMIZERS
from torch import nn
from torch.optim import Optimizer

from densevit.engine.layer_decay import HOSTS_CONSTRUCTORS
from densevit.errors import UserError, unknown_name
from densevit.models.backbones.base import Backbone

# TrainStep does these itself, without waiting for the device.
_TAKEN_OVER = ("accumulative_counts", "clip_grad", "dtype", "loss_scale")


def build_optimizer(model: nn.Module, optim_wrapper: Mapping[str, Any]) -> OptimWrapper:
    options = {key: deepcopy(value) for key, value in optim_wrapper.items() if key not in _TAKEN_OVER}
    if options.setdefault("type", "OptimWrapper") == "AmpOptimWrapper":
        options["type"] = "OptimWrapper"
    kind = options["optimizer"]["type"]
    with OPTIMIZERS.switch_scope_and_registry(None) as registry:
        if isinstance(kind, str) and registry.get(kind) is None:
            raise unknown_name("optimizer", kind, OPTIMIZERS.module_dict)
    if kind in ("Adam", "AdamW") and not options["optimizer"].get("foreach"):
        options["optimizer"].setdefault("fused", True)
    constructor = str(options.get("constructor")).rpartition(".")[2]
    backbone = getattr(model, "backbone", model)
    if constructor in HOSTS_CONSTRUCTORS and (isinstance(backbone, Backbone) or not [*backbone.parameters()]):
        options["constructor"] = "densevit.LayerDecayOptimizerConstructor"
    try:
        wrapper = build_optim_wrapper(model, options)
    except NotImplementedError as error:
        if constructor not in HOSTS_CONSTRUCTORS:
            raise
        raise UserError(
            f"{constructor} does not know the layers of {type(backbone).__name__}. Use one of "
            "densevit's backbones, or set the rates in paramwise_cfg.custom_keys with no constructor."
        ) from error
    _merge_groups(wrapper.optimizer)
    return wrapper


def _merge_groups(optimizer: Optimizer) -> None:
    """mmengine gives each parameter a group of its own, and a fused optimiser launches once per group."""
    merged: dict[str, dict[str, Any]] = {}
    for group in optimizer.param_groups:
        settings = repr(sorted((key, value) for key, value in group.items() if key != "params"))
        merged.setdefault(settings, dict(group, params=[]))["params"] += group["params"]
    optimizer.param_groups = list(merged.values())


def optimizer_state(optimizer: Optimizer, model: nn.Module) -> dict[str, Any]:
    """Rates and other settings are left out: they follow from the config and the step."""
    state = {name: optimizer.state[p] for name, p in model.named_parameters() if p in optimizer.state}
    return dict(type=type(optimizer).__name__, state=state)


def load_optimizer_state(optimizer: Optimizer, model: nn.Module, saved: Mapping[str, Any]) -> None:
    if saved["type"] != type(optimizer).__name__:
        raise UserError(
            f"The run was trained with {saved['type']}, but the config has {type(optimizer).__name__}. "
            "Resume it with its own config, or start a new run from its weights with --pretrained."
        )
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = {
        index: {
            key: _laid_out_like(parameter, value) for key, value in saved["state"][names[parameter]].items()
        }
        for index, parameter in enumerate(parameters)
        if names[parameter] in saved["state"]
    }
    optimizer.load_state_dict(dict(optimizer.state_dict(), state=state))


def _laid_out_like(parameter: torch.Tensor, value: Any) -> Any:
    """A fused optimiser walks a parameter and its moments in memory order."""
    if isinstance(value, torch.Tensor) and value.ndim and value.shape == parameter.shape:
        return torch.empty_like(parameter).copy_(value)
    return value
