import pytest
import torch
from mmengine.optim import build_optim_wrapper
from tiny_backbones import TINY
from tiny_detr import TRANSFORMER, batch, total

from densevit.configure.loading import load_config
from densevit.models.build import build_model
from densevit.tasks.detection import TASK


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


def test_r50_has_the_originals_parameters_and_learning_rates():
    config = load_config("detr_r50_coco", {"model.num_classes": 91})
    with torch.device("meta"):
        model = build_model(config)
    assert count(model.transformer.encoder.parameters()) == 7_890_432
    assert count(model.parameters()) == 41_524_768
    assert count(p for p in model.parameters() if p.requires_grad) == 41_302_368
    groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    fast = [
        parameter
        for group in groups
        if group["lr"] == 1e-4
        for parameter in group["params"]
        if parameter.requires_grad
    ]
    assert count(fast) == 18_069_856


@pytest.mark.parametrize(
    ("name", "arch"),
    [
        ("r50_dc5", dict(depths=(1, 1, 1, 2), width=2)),
        ("mpvit_small", TINY["mpvit"]),
        ("swin_tiny", TINY["swin"]),
        ("pvtv2_b2", TINY["pvtv2"]),
    ],
)
def test_each_config_gives_every_trainable_parameter_a_gradient_and_predicts(name, arch):
    options = {"model.backbone.arch": dict(arch, _delete_=True), "model.transformer": TRANSFORMER}
    model = build_model(load_config(f"detr_{name}_coco", options))
    total(model(*batch(), mode="loss")).backward()
    assert all(p.grad is not None and p.grad.isfinite().all() for p in model.parameters() if p.requires_grad)
    assert [len(sample.pred_instances) for sample in model.eval()(*batch(), mode="predict")] == [30, 30]


def test_a_model_that_stops_at_proposals_predicts_no_classes():
    names = ("mmdet::rpn/rpn_r50_fpn_1x_coco.py", "mpvit_maskrcnn_coco", "dino_r50_coco")
    assert [TASK.predicts_classes(load_config(name).model) for name in names] == [False, True, True]
