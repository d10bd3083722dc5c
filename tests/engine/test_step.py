from copy import deepcopy

import pytest
import torch
from mmengine.optim import build_optim_wrapper
from tiny_runs import first_batches, history, names_in, train

from densevit.benchmark.synchronisations import count_synchronisations
from densevit.configure.loading import load_config
from densevit.engine.batches.sharing import consolidated
from densevit.engine.batches.workers import Batch
from densevit.engine.hardware.device import map_tensors, to_device
from densevit.engine.step import TrainStep
from densevit.engine.training import monitor
from densevit.engine.training.delayed_scalars import DelayedScalars
from densevit.models.build import build_model

ADAMW = dict(optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.5, eps=1e-3), clip_grad=dict(max_norm=0.05))
SGD = dict(optimizer=dict(type="SGD", lr=0.01, momentum=0.9), clip_grad=dict(type="value", clip_value=0.01))
GROUPS = dict(paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys=dict(backbone=dict(lr_mult=0.1))))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NO_CHANCE = {
    "model.backbone.drop_path_rate": 0.0,
    "model.decode_head.dropout_ratio": 0.0,
    "model.auxiliary_head.dropout_ratio": 0.0,
}


def everything(step):
    return deepcopy((step.model.state_dict(), step.optimizer.state_dict()["state"]))


@pytest.mark.parametrize("optimizer", [ADAMW | GROUPS, SGD], ids=["adamw", "sgd"])
def test_steps_equal_mmengines(upernet, optimizer):
    config = load_config(upernet, NO_CHANCE)
    theirs = build_model(config)
    ours = TrainStep(to_device(deepcopy(theirs), torch.device("cpu")), optimizer, "fp32")
    wrapper = build_optim_wrapper(theirs, dict(optimizer, accumulative_counts=2))
    batches = first_batches(config, 4)
    for passes in (batches[:2], batches[2:]):
        losses = [theirs.train_step(deepcopy(batch), wrapper)["loss"] for batch in passes]
        torch.testing.assert_close(ours(passes)["loss"], sum(losses) / 2)
    torch.testing.assert_close(ours.model.state_dict(), theirs.state_dict(), rtol=1e-4, atol=1e-5)
    assert len(ours.optimizer.param_groups) <= 3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("optimizer", [ADAMW, SGD], ids=["adamw", "sgd"])
@pytest.mark.parametrize("poisoned", ["image", "gradient"])
def test_a_step_that_is_not_finite_changes_nothing(upernet, optimizer, poisoned, device):
    config = load_config(upernet)
    step = TrainStep(to_device(build_model(config), torch.device(device)), optimizer, "bf16")
    good, bad = first_batches(config, 2)
    assert step([good])["skipped"] == 0
    before = everything(step)
    hook = next(step.model.parameters()).register_hook(
        lambda g: g * torch.inf if poisoned == "gradient" else g
    )
    if poisoned == "image":
        bad["inputs"][0] = bad["inputs"][0] * torch.nan
    assert step([good, bad])["skipped"] == 1
    torch.testing.assert_close(everything(step), before, rtol=0, atol=0)
    hook.remove()
    assert step([good])["skipped"] == 0


@pytest.mark.parametrize(
    ("model", "layer"), [("mask_rcnn", "rpn_cls"), ("mask_rcnn", "fc_cls"), ("detr", "heads")]
)
def test_one_nan_logit_skips_a_detectors_step(request, model, layer):
    config = load_config(request.getfixturevalue(model))
    step = TrainStep(build_model(config), ADAMW, "bf16")
    part = next(module for name, module in step.model.named_modules() if name.endswith(layer))
    with torch.no_grad():
        next(value for name, value in part.named_parameters() if name.endswith("bias"))[0] = torch.nan
    before = deepcopy(step.model.state_dict())
    assert step(first_batches(config, 1))["skipped"] == 1
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_a_short_fp16_run_loses_no_step_to_the_loss_scale(upernet, tmp_path):
    heavy = dict(model__decode_head__loss_decode__loss_weight=1000, train_cfg__max_iters=2)
    checkpoint = train(upernet, tmp_path, "--precision", "fp16", **heavy)
    assert checkpoint["loss_scaler"]["scale"] < 2**14  # it took more overflows than the run has steps
    assert history(tmp_path)["train"][0]["skipped"] == 0
    assert checkpoint["state_dict"]["decode_head.bottleneck.bn.num_batches_tracked"] in (2, 4)


def test_a_run_of_skipped_steps_stops_with_a_message(upernet, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(monitor, "MOST_SKIPS", 3)
    with pytest.raises(SystemExit, match=r"3 steps in a row .* not finite"):
        train(upernet, tmp_path, model__decode_head__loss_decode__loss_weight="inf")
    assert "Skipped step 1" in capsys.readouterr().out
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_segmentation_step_never_waits(upernet, precision, device):
    config = load_config(upernet)
    step = TrainStep(to_device(build_model(config), torch.device(device)), ADAMW, precision)
    readout, batches = DelayedScalars(delay=2), first_batches(config, 2)
    step(batches)

    def work():
        # On a CPU, .cpu() is what marks a tensor as the host's.
        loaded = [Batch(map_tensors(torch.Tensor.cpu, data), seed=0) for data in batches]
        passes = [batch.pin_memory() for batch in loaded] if device == "cuda" else loaded
        assert [len(readout.exchange(step(passes))) for _ in range(3)] == [0, 0, 1]

    waits = count_synchronisations(work, device)
    assert [line for line in waits if not line.endswith(" cpu")] == []
    assert sum(waits.values()) <= 8  # the marking of four images and their labels


def test_log_values_arrive_late_but_whole():
    readout = DelayedScalars(delay=2)
    rows = [readout.exchange({"loss": torch.tensor(float(n))}, flush=n == 3) for n in range(4)]
    assert [[row["loss"] for row in due] for due in rows] == [[], [], [0], [1, 2, 3]]


def test_a_run_with_a_gpus_delay_logs_every_step(upernet, finished, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "DelayedScalars", lambda delay: DelayedScalars(2))
    train(upernet, tmp_path)
    losses = [row["loss"] for row in history(finished)["train"]]
    late = [row["loss"] for row in history(tmp_path)["train"] if "loss" in row]
    assert late == pytest.approx([losses[0], sum(losses[1:]) / 3])


def test_every_tensor_of_a_batch_is_reached(mask_rcnn):
    (batch,) = first_batches(load_config(mask_rcnn), 1)
    mapped = map_tensors(torch.Tensor.double, batch)
    objects, original = (data["data_samples"][0].gt_instances for data in (mapped, batch))
    assert {mapped["inputs"][0].dtype, objects.bboxes.dtype, objects.labels.dtype} == {torch.float64}
    assert original.bboxes.dtype == torch.float32 and objects.masks is original.masks
    assert mapped["data_samples"][0].img_path == batch["data_samples"][0].img_path


@pytest.mark.parametrize("model", ["upernet", "mask_rcnn"])
def test_a_consolidated_batch_keeps_its_values_and_layouts(request, model):
    (batch,) = first_batches(load_config(request.getfixturevalue(model)), 1)
    batch["odd"] = [torch.empty(0, 4), torch.tensor(True), torch.arange(9)[::2], torch.ones(1).expand(3)]
    before, after = [], []
    for found, data in ((before, batch), (after, consolidated(batch))):
        map_tensors(lambda tensor, found=found: found.append(tensor) or tensor, data)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert after[0].stride() == before[0].stride()
    blocks = {tensor.untyped_storage().data_ptr() for tensor in after if tensor.numel()}
    assert len(blocks) == len({tensor.dtype for tensor in before if tensor.numel()})
