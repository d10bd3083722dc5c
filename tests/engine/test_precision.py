"""Mixed precision, as a CPU can run it."""

from copy import deepcopy
from itertools import count

import pytest
import torch
from mmcv.ops import MultiScaleDeformableAttention
from tiny_runs import first_batches

from densevit.configure.loading import load_config
from densevit.configure.overrides import set_pretrained
from densevit.engine.batches.workers import Batch
from densevit.engine.hardware.device import autocast, choose_device, send, to_device
from densevit.engine.hardware.precision import precision_for
from densevit.engine.step import TrainStep
from densevit.models.build import build_model
from densevit.tasks import task_of

FAMILIES = ("mpvit", "swin", "pvt")
HEADLINE = {
    **{f"{family}_upernet_ade20k": "upernet" for family in FAMILIES},
    **{f"{family}_maskrcnn_coco": "mask_rcnn" for family in FAMILIES},
    "detr_r50_coco": "detr",
}
SMALL_INPUTS = {
    "upernet": {"model.data_preprocessor.size": (48, 48)},
    "mask_rcnn": {"model.train_cfg.rcnn.sampler.num": 32, "model.test_cfg.rpn.max_per_img": 30},
    "detr": {},
}


def share_proposals(head, proposals):
    """A second head gets the first's, step by step. With its own it would sample other regions."""
    loss, steps = head.loss, count()

    def with_shared(maps, own, samples):
        proposals.append(own)
        return loss(maps, proposals[next(steps)], samples)

    head.loss = with_shared


def assert_bf16_follows_fp32(config, data, steps, learning_rate):
    """From the same weights, on the same batch, which both must learn."""
    device = choose_device()
    config.optim_wrapper.optimizer.lr = learning_rate
    start = build_model(config)
    start.init_weights()
    data.train_dataloader.batch_size = 4
    (batch,), (image,) = first_batches(data, 1), first_batches(data, 1, "test")
    curves, proposals = {}, []
    for precision in ("fp32", "bf16"):
        step = TrainStep(to_device(deepcopy(start), device), config.optim_wrapper, precision)
        if hasattr(start, "roi_head"):
            share_proposals(step.model.roi_head, proposals)
        logs = [step([Batch(batch, seed)]) for seed in range(steps)]
        assert not any(log["skipped"] for log in logs)
        curves[precision] = torch.stack([log["loss"] for log in logs])
    assert not torch.equal(curves["bf16"], curves["fp32"])
    fall = curves["fp32"][0] - curves["fp32"][-1]
    assert fall > 0.05 * curves["fp32"][0]
    torch.testing.assert_close(curves["bf16"], curves["fp32"], rtol=0.01, atol=0)

    with torch.no_grad(), autocast(device, "bf16"):
        (mixed,) = step.model.eval().test_step(send(image, device))
    with torch.no_grad():
        (full,) = step.model.test_step(send(image, device))
    if task_of(config).name == "segmentation":
        assert (mixed.pred_sem_seg.data == full.pred_sem_seg.data).float().mean() > 0.9
    else:
        # bf16 cannot hold a coordinate to the pixel, and NumPy cannot hold bf16.
        assert mixed.pred_instances.bboxes.dtype == mixed.pred_instances.scores.dtype == torch.float32
        best = [sample.pred_instances.scores.max() for sample in (mixed, full)]
        torch.testing.assert_close(*best, rtol=0.1, atol=0)


@pytest.mark.parametrize("model", SMALL_INPUTS)
def test_tiny_models(request, model):
    config = load_config(request.getfixturevalue(model))
    assert_bf16_follows_fp32(config, config, steps=6, learning_rate=1e-2 if model == "upernet" else 2e-3)


@pytest.mark.parametrize(
    ("asked", "ours", "stock"),
    [("auto", "bf16", "fp32"), ("mixed", "bf16", "fp16"), ("bf16", "bf16", "bf16")],
)
def test_a_gpu_spares_stock_detectors_bf16(mask_rcnn, monkeypatch, asked, ours, stock):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    for head, expected in (("densevit.RPNHead", ours), ("RPNHead", stock)):
        config = load_config(mask_rcnn, {"model.rpn_head.type": head})
        assert precision_for(build_model(config), config, asked, torch.device("cuda"), True) == expected


def test_a_gpu_spares_deformable_attention_bf16(monkeypatch):
    """mmseg's Mask2Former has it, and none of mmdet's heads."""
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: True)
    assert precision_for(MultiScaleDeformableAttention(), {}, "auto", torch.device("cuda"), True) == "fp32"


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADLINE)
def test_headline_models(request, name):
    config = load_config(name, SMALL_INPUTS[HEADLINE[name]])
    config.merge_from_dict({"model.test_cfg.rcnn.score_thr": 0.0} if "rcnn" in name else {})
    set_pretrained(config, "none")
    data = load_config(request.getfixturevalue(HEADLINE[name]))
    assert_bf16_follows_fp32(config, data, steps=8, learning_rate=1e-4 if "upernet" in name else 1e-5)
