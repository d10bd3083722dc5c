"""Rows for single operations: DETR's loss, the SASA layer, and each Triton kernel."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from mmengine.registry import MODELS, DefaultScope
from torch import Tensor
from torch.utils._pytree import tree_leaves

from densevit.benchmark.measurement import Figures, Side, measure
from densevit.benchmark.models import exact_convolutions, relative_error
from densevit.benchmark.setting import Setting
from densevit.benchmark.speed.kernel_calls import KERNELS
from densevit.benchmark.speed.peers import STOCK
from densevit.benchmark.speed.row import NotRun, Trial, within_tolerance
from densevit.configure.loading import load_config
from densevit.engine.acceleration.prover import Prover, has_trials
from densevit.engine.acceleration.workload import FastPath, Workload
from densevit.engine.hardware.device import DTYPES, autocast, send
from densevit.layers.sasa import SASA
from densevit.ops import backend
from densevit.tasks.detection import TASK


def detr_loss(trial: Trial) -> Figures:
    """Matching, loss and gradients, for six decoder layers of two images."""
    device, size = trial.setting.device, (800, 1216)
    model = load_config(STOCK["detr_r50_coco"]).model
    random = np.random.default_rng(0)
    instances = [send(TASK.random_labels(random, size, 80).gt_instances, device) for _ in range(2)]
    for objects in instances:
        objects.bboxes = objects.bboxes.tensor
    logits = torch.randn(6, 2, 100, 81, device=device, requires_grad=True)
    boxes = torch.rand(6, 2, 100, 4, device=device, requires_grad=True)

    def loss_of(kind: str) -> Callable[[], list[Tensor]]:
        with DefaultScope.overwrite_default_scope("mmdet"):
            head = MODELS.build(dict(model.bbox_head, type=kind, train_cfg=model.train_cfg)).to(device)

        def work() -> list[Tensor]:
            losses = head.loss_by_feat(logits, boxes, instances, [dict(img_shape=size)] * 2)
            total: Any = sum(value.sum() for name, value in losses.items() if "loss" in name)
            return [total, *torch.autograd.grad(total, [logits, boxes])]

        return work

    ours, peer = loss_of("densevit.DETRHead"), loss_of("DETRHead")
    error = within_tolerance(relative_error(ours(), peer()))
    sides = measure({"ours": Side(ours), "peer": Side(peer)}, _often(trial.setting, 100), trial.counts)
    return {"work": "6 layers, 2 images, 100 queries, fp32", "error": error, "sides": sides}


def sasa_layer(trial: Trial) -> Figures:
    """The first stage of a SASA ResNet at 224x224, forward and backward."""
    setting = trial.setting
    images, side = (1, 8) if setting.small else (32 if setting.on_gpu else 4, 56)
    layer = SASA(64, 64).to(setting.device)
    x = torch.randn(images, side, side, 64, device=setting.device).permute(0, 3, 1, 2).requires_grad_()
    backends, path = {"ours": setting.backend, "peer": "plain"}, FastPath()
    if has_trials(setting.device, "off"):
        work = Workload(
            layer, _mean_square, lambda: [x.detach()], setting.precision, True, False, str(x.shape)
        )
        path = Prover(work).choose("off", 0, path)
    with path.active():
        result = _compare(lambda x, *_: layer(x), [x, *layer.parameters()], backends, trial, cast=False)
    return result | {"work": f"7x7, {images}x64x{side}x{side}", "note": "peer: unfolding"}


def _mean_square(layer: SASA, x: Tensor) -> Tensor:
    return layer(x).float().square().mean()


def kernel(name: str, trial: Trial) -> Figures:
    """A Triton kernel beside the operation's torch path. "compiled" is that path under `torch.compile`."""
    setting = trial.setting
    if not setting.on_gpu and not (setting.small and os.environ.get("TRITON_INTERPRET") == "1"):
        raise NotRun("needs a CUDA device, or --small with TRITON_INTERPRET=1")
    function, inputs = KERNELS[name](setting.small, setting.device)
    backends = {"ours": "triton", "peer": "torch"} | ({"compiled": "torch"} if setting.on_gpu else {})
    result = _compare(function, inputs, backends, trial, cast=True)
    return result | {"work": "x".join(map(str, inputs[0].shape)), "note": "peer: our torch path"}


def _compare(
    function: Callable, inputs: Sequence[Tensor], backends: dict[str, str], trial: Trial, cast: bool
) -> Figures:
    """With `cast`, the first input is an activation, which arrives in the setting's precision."""
    setting = trial.setting

    def work_on(name: str, inputs: Sequence[Tensor], precision: str) -> Callable[[], list[Tensor]]:
        call = torch.compile(function) if name == "compiled" else function
        wanted = [tensor for tensor in inputs if tensor.requires_grad]

        def work() -> list[Tensor]:
            with backend.using(backends[name]):
                with autocast(setting.device, precision):
                    output = tree_leaves(call(*inputs))[0]
                return [output, *(torch.autograd.grad(output, wanted, output.detach()) if wanted else ())]

        return work

    with exact_convolutions():
        ours, theirs = (work_on(name, inputs, "fp32")() for name in ("ours", "peer"))
    # Labels flip where two scores tie within rounding, so they are compared by the share that differs.
    is_labels = not ours[0].is_floating_point()
    error = (ours[0] != theirs[0]).float().mean().item() if is_labels else relative_error(ours, theirs)
    within_tolerance(error)
    del ours, theirs
    if cast:
        first, *rest = inputs
        inputs = [first.detach().to(DTYPES[setting.precision]).requires_grad_(first.requires_grad), *rest]
    sides = {
        name: Side(work_on(name, inputs, setting.precision), compiled=name == "compiled") for name in backends
    }
    return {"error": error, "sides": measure(sides, _often(setting), trial.counts)}


def _often(setting: Setting, calls: int = 10) -> Setting:
    """Short work needs more calls for a steady median."""
    return setting if setting.small else replace(setting, repeats=max(setting.timed_calls, calls))
