"""A training step and a prediction: as our commands run them, and as the stock stack does."""

import math
import time
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.optim import build_optim_wrapper

from densevit.benchmark.measurement import Side
from densevit.benchmark.setting import Setting
from densevit.engine.acceleration.prover import Prover, has_trials
from densevit.engine.acceleration.workload import FastPath, Workload, predictions, training_loss
from densevit.engine.batches.workers import Batch
from densevit.engine.hardware.device import autocast, send, to_device
from densevit.engine.step import TrainStep
from densevit.ops import backend
from densevit.tasks import task_of


def our_step(model: BaseModel, config: Config, batch: dict, setting: Setting, training: bool) -> Side:
    """From a batch on the host to updated weights, or to predictions on the device."""
    to_device(model, setting.device).train(training)
    data = Batch(batch).pin_memory().data if setting.on_gpu else batch
    # As in a video, every image has one size, unless it would not in training either.
    varying_sizes = not task_of(config).trains_at_one_size(config)
    forward, shapes = training_loss if training else predictions, [image.shape for image in batch["inputs"]]
    work = Workload(model, forward, lambda: [batch], setting.precision, training, varying_sizes, str(shapes))
    if not training:
        return accelerated(
            Side(lambda: _predict(model, send(data, setting.device), setting), model), work, setting
        )
    step = TrainStep(model, config.optim_wrapper, setting.precision)
    _hold_still(step.optimizer)
    return accelerated(Side(lambda: step([data]), model, step.optimizer), work, setting)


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


def accelerated(side: Side, work: Workload, setting: Setting) -> Side:
    """The side on the path that a long run would take. Work whose sizes vary has no graphs."""
    compilation = "blocks" if setting.compile == "graphs" and work.varying_sizes else setting.compile
    path, work = FastPath.forced(compilation), replace(work, compiler=setting.compiler)
    began = time.monotonic()
    with backend.using(setting.backend):
        if has_trials(setting.device, compilation):
            prover = Prover(work)
            path = prover.choose(compilation, math.inf, FastPath())
            side.path = prover.describe(path)
    side.trial_seconds, side.compiled, run = time.monotonic() - began, path.compile(work), side.work

    def on_path() -> Any:
        with path.active():
            return run()

    return replace(side, work=on_path)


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
