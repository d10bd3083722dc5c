"""A training step and a prediction: as our commands run them, and as the stock stack does."""

from copy import deepcopy
from typing import Any

import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper
from torch import nn

from densevit.benchmark.measurement import Side
from densevit.benchmark.setting import Setting
from densevit.engine.batches.workers import Batch
from densevit.engine.compilation import compile_model
from densevit.engine.graphs import replay_as_graphs
from densevit.engine.hardware.device import autocast, send, to_device
from densevit.engine.step import TrainStep
from densevit.tasks import task_of


def our_step(model: BaseModel, config: Config, batch: dict, setting: Setting, training: bool) -> Side:
    """From a batch on the host to updated weights, or to predictions on the device."""
    to_device(model, setting.device).train(training)
    task = task_of(config)
    compiled = compile_ours(
        model, setting, task.varying_sizes(training), training, not task.varying_sizes(True)
    )
    data = Batch(batch).pin_memory().data if setting.on_gpu else batch
    if training:
        step = TrainStep(model, config.optim_wrapper, setting.precision)
        _hold_still(step.optimizer)
        return Side(lambda: step([data]), model, step.optimizer, compiled=compiled)
    return Side(lambda: _predict(model, send(data, setting.device), setting), model, compiled=compiled)


def stock_step(
    model: BaseModel, config: Config, batch: dict, setting: Setting, training: bool, compiled: bool = False
) -> Side:
    """mmengine's `train_step` or `test_step`. It is spared `AmpOptimWrapper`'s loss scaling, which waits."""
    model.to(setting.device).train(training)
    if compiled:
        model.compile(backend=setting.compiler)
    if not training:
        return Side(lambda: _predict(model, batch, setting), model, compiled=compiled)
    options = deepcopy(config.optim_wrapper)
    options.update(type="OptimWrapper", accumulative_counts=1)
    for key in ("dtype", "loss_scale"):
        options.pop(key, None)
    wrapper = build_optim_wrapper(model, options)
    _hold_still(wrapper.optimizer)

    def step() -> None:
        with autocast(setting.device, setting.precision):
            losses = model(**model.data_preprocessor(batch, True), mode="loss")
        wrapper.update_params(model.parse_losses(losses)[0])

    return Side(step, model, wrapper.optimizer, compiled=compiled)


def compile_ours(
    model: nn.Module,
    setting: Setting,
    varying_sizes: bool = False,
    training: bool = True,
    graphs: bool = True,
) -> bool:
    """As the setting asks. A model that cannot use `graphs` has its blocks compiled instead."""
    if setting.compile == "graphs" and graphs:
        return replay_as_graphs(model, training)
    return setting.compile != "off" and compile_model(model, varying_sizes, training, setting.compiler)


@torch.no_grad()
def _predict(model: BaseModel, batch: dict, setting: Setting) -> Any:
    with autocast(setting.device, setting.precision):
        return model.test_step(batch)


def _hold_still(optimizer: torch.optim.Optimizer) -> None:
    """At a rate of zero every step does the same work. One empty step creates the optimiser's state."""
    for group in optimizer.param_groups:
        group["lr"] = 0.0
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    optimizer.step()
    optimizer.zero_grad()
