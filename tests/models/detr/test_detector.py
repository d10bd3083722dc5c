import copy

import pytest
import torch
from tiny_detr import BACKBONE, TRANSFORMER, batch, build, mmdet_detr, randomise, tiny_detr, total

from densevit.benchmark.synchronisations import count_synchronisations
from densevit.engine.compilation import compiled_parts
from densevit.errors import UserError


@pytest.fixture
def pair():
    stock, ours = randomise(mmdet_detr()).train(), tiny_detr()
    ours.load_state_dict(stock.state_dict())
    return stock, ours


def gradients(model, images, samples):
    loss = total(model(images, samples, mode="loss"))
    loss.backward()
    return loss, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("sizes", [((97, 130), (120, 75)), ((65, 90), (65, 90))])
def test_outputs_loss_and_gradients_equal_mmdets(pair, sizes):
    stock, ours = pair
    images, samples = batch(sizes, (0, 5))
    torch.testing.assert_close(ours(images, samples), stock(images, samples))
    (loss, found), (expected_loss, expected) = (gradients(model, images, samples) for model in (ours, stock))
    torch.testing.assert_close(loss, expected_loss)
    expected = ours.convert_weights(expected)
    backbone = {
        key.removeprefix("backbone."): expected.pop(key) for key in list(expected) if "backbone" in key
    }
    expected |= {f"backbone.{key}": value for key, value in ours.backbone.convert_weights(backbone).items()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@torch.no_grad()
def test_predictions_equal_mmdets_once_sorted_and_clipped(pair):
    images, samples = batch()
    expected, found = (model.eval()(images, copy.deepcopy(samples), mode="predict") for model in pair)
    for ours, stock in zip(found, expected, strict=True):
        height, width = ours.img_shape
        order = (ours.pred_instances.scores[None] - stock.pred_instances.scores[:, None]).abs().argmin(1)
        boxes = ours.pred_instances[order]
        clipped = boxes.bboxes.clamp(min=0).minimum(torch.tensor([width * 2.0, height * 4.0] * 2))
        torch.testing.assert_close(boxes.scores, stock.pred_instances.scores)
        torch.testing.assert_close(boxes.labels, stock.pred_instances.labels)
        torch.testing.assert_close(clipped, stock.pred_instances.bboxes, rtol=0, atol=1e-2)


def test_a_training_step_waits_for_the_device_once():
    model, inputs = tiny_detr(), batch()
    assert count_synchronisations(lambda: gradients(model, *inputs)).total() == 1


def test_under_autocast_boxes_stay_fp32_and_the_loss_follows():
    model, (images, samples) = tiny_detr(), batch()
    with torch.autocast("cpu"):
        _, boxes = model(images, samples)
        loss, found = gradients(model, images, samples)
    assert boxes.dtype == torch.float32
    assert all(gradient.isfinite().all() for gradient in found.values())
    torch.testing.assert_close(loss, total(model(images, samples, mode="loss")), rtol=0.02, atol=0)


def test_recomputing_the_backbone_gives_the_same_gradients():
    model, inputs = tiny_detr(), batch()
    recomputing = tiny_detr(backbone=BACKBONE | dict(with_cp=True))
    recomputing.load_state_dict(model.state_dict())
    torch.testing.assert_close(gradients(recomputing, *inputs), gradients(model, *inputs))


def test_the_network_traces_whole_and_its_blocks_are_marked_for_compilation():
    backbone = dict(type="densevit.FrozenResNet", arch=dict(depths=(1, 1, 1, 2), width=2))
    model, images = tiny_detr(backbone=backbone, decoder_layers=1), torch.randn(2, 3, 70, 90)

    def network(sizes):
        return model.heads(model.decode(images, sizes))

    sizes = torch.tensor([[70, 40], [33, 90]])
    torch.testing.assert_close(torch.compile(network, fullgraph=True, backend="eager")(sizes), network(sizes))
    marked = {type(module).__name__ for module, _ in compiled_parts(model)}
    assert marked >= {
        "Bottleneck",
        "EncoderLayer",
        "DecoderLayer",
        "PredictionHeads",
        "HungarianLoss",
        "HungarianMatcher",
    }


def test_a_stock_backbone_and_a_configured_loss_plug_in():
    criterion = dict(
        type="densevit.HungarianLoss", matcher=dict(type="densevit.HungarianMatcher"), bbox_weight=0
    )
    backbone = dict(type="ResNet", depth=18, base_channels=2)
    config = dict(type="densevit.DETR", backbone=backbone, transformer=TRANSFORMER, criterion=criterion)
    with pytest.raises(UserError, match="in_channels"):
        build(config)
    losses = build(config | dict(in_channels=16))(*batch(), mode="loss")
    assert losses["loss_bbox"] == 0 and losses["loss_iou"] > 0


def test_our_head_in_a_stock_config_follows_its_weights():
    costs = [dict(type="IoUCost", weight=0.5), dict(type="ClassificationCost", weight=30.0)]
    options = {
        "bbox_head.loss_cls": dict(bg_cls_weight=0.3, loss_weight=2.0),
        "bbox_head.loss_bbox.loss_weight": 3.0,
        "bbox_head.loss_iou.loss_weight": 0.7,
        "train_cfg.assigner.match_costs": costs,
    }
    stock = randomise(mmdet_detr(**options)).train()
    ours = mmdet_detr(**options, **{"bbox_head.type": "densevit.DETRHead"}).train()
    ours.load_state_dict(stock.state_dict())
    inputs = batch()
    torch.testing.assert_close(gradients(ours, *inputs), gradients(stock, *inputs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [
        ("bbox_head.loss_cls.use_sigmoid", True, "loss_cls"),
        ("bbox_head.loss_iou.type", "DIoULoss", "loss_iou"),
        ("train_cfg.assigner.match_costs", [dict(type="BBoxL1Cost")], "match_costs"),
    ],
)
def test_our_head_refuses_settings_for_another_loss(option, value, named):
    with pytest.raises(UserError, match=named):
        mmdet_detr(**{"bbox_head.type": "densevit.DETRHead", option: value})


def test_the_stock_head_predicts_in_fp32_under_autocast():
    head = mmdet_detr(**{"bbox_head.type": "densevit.DETRHead"}).bbox_head
    states = torch.randn(3, 2, 30, 16).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = head(states)
    torch.testing.assert_close(mixed, head(states.float()), rtol=0, atol=0)
