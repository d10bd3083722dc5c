"""What RF-DETR does beyond its peers: other backbones and sizes, few cells, and lower precision."""

from copy import deepcopy

import pytest
import torch
from tiny_backbones import TINY, tiny
from tiny_rfdetr import BACKBONE, SIDE, batch, scramble, tiny_rfdetr
from torch.nn import functional as F

from densevit.benchmark.models import exact_convolutions
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.engine.hardware.device import send
from densevit.errors import UserError
from densevit.models.backbones.vit import DINOv2
from densevit.models.rfdetr.backbone import WindowedDINOv2


def train_and_predict(model, images, samples):
    loss, _ = model.parse_losses(model.train()(images, samples, mode="loss"))
    loss.backward()
    assert loss.isfinite()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name  # DDP waits for each
    with torch.no_grad():
        return loss, [sample.pred_instances for sample in model.eval()(images, samples, mode="predict")]


@pytest.mark.parametrize("family", TINY)
def test_takes_any_backbone(family):
    model = tiny_rfdetr(backbone=tiny(family, (64, 64)), mask_head=True)
    _, found = train_and_predict(model, *batch([(64, 64), (50, 61)]))
    assert [each.masks.shape for each in found] == [(10, 64, 64), (10, 50, 61)]


@pytest.mark.parametrize(("size", "counts"), [((5, 7), (1, 0)), ((37, 53), (0, 0)), ((16, 24), (7, 7))])
def test_any_size_with_any_number_of_objects(size, counts):
    _, found = train_and_predict(tiny_rfdetr(mask_head=True, num_queries=5), *batch([size] * 2, counts))
    assert found[0].masks.shape == (5, *size)
    assert found[0].bboxes.isfinite().all()


def test_one_window_is_dinov2():
    arch = dict(BACKBONE["arch"], patch=8)
    plain = scramble(DINOv2(arch, image_size=SIDE, out_indices=(3,)))
    windowed = WindowedDINOv2(arch, patch=8, windows=1, image_size=SIDE)
    windowed.load_state_dict(plain.state_dict())
    images = torch.randn(2, 3, SIDE, SIDE)
    torch.testing.assert_close(windowed(images)[-1], plain(images)[0])


def test_a_resampled_kernel_sees_the_resized_patch():
    kernel, images = torch.randn(16, 3, 14, 14), torch.randn(4, 3, 8, 8)
    backbone = WindowedDINOv2(BACKBONE["arch"], patch=8)
    converted = backbone.convert_weights({"patch_embed.proj.weight": kernel})["patch_embed.weight"]
    resized = F.interpolate(images, 14, mode="bicubic", antialias=True)
    torch.testing.assert_close(F.conv2d(images, converted), F.conv2d(resized, kernel), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(groups=0), "must be positive"),
        (dict(cross_heads=3), "multiple of"),
        (dict(backbone=dict(BACKBONE, stage_ends=(2, 2, 6, 9))), "rising numbers from 1 to 8"),
        (dict(backbone=dict(BACKBONE, position="sincos")), "learned positions"),
        (dict(backbone=dict(type="ResNet", depth=18, base_channels=2)), "out_strides"),
    ],
)
def test_refuses(options, words):
    with pytest.raises(UserError, match=words):
        tiny_rfdetr(**options)


def test_boxes_keep_their_precision_under_autocast():
    model, (images, samples) = scramble(tiny_rfdetr(mask_head=True)), batch()
    with torch.autocast("cpu", torch.bfloat16):
        _, [found, _] = train_and_predict(model, images, samples)
    assert found.bboxes.dtype == found.scores.dtype == torch.float32
    assert (found.bboxes != found.bboxes.bfloat16()).any()


@pytest.mark.gpu
@pytest.mark.parametrize("masks", [False, True])
def test_a_gpu_agrees_with_a_cpu_and_is_waited_for_once(masks, monkeypatch):
    points = torch.rand(1, 1000, 2)
    monkeypatch.setattr(
        torch, "rand", lambda n, count, _, device: points[:, :count].repeat(n, 1, 1).to(device)
    )
    model, (images, samples) = scramble(tiny_rfdetr(mask_head=masks)), batch()
    on_card, inputs = deepcopy(model).cuda(), send([images, deepcopy(samples)], torch.device("cuda"))
    expected, [wanted, _] = train_and_predict(model, images, samples)
    with exact_convolutions():
        loss, [found, _] = train_and_predict(on_card, *inputs)
    torch.testing.assert_close(
        (loss, found.bboxes, on_card.backbone.pos_embed.grad),
        (expected, wanted.bboxes, model.backbone.pos_embed.grad),
        rtol=1e-3,
        atol=1e-3,
        check_device=False,
    )

    monkeypatch.undo()  # the stand-in uploads its points, which waits

    def step():
        with torch.autocast("cuda", torch.bfloat16):
            on_card.parse_losses(on_card.train()(*inputs, mode="loss"))[0].backward()
            on_card.eval()(*inputs, mode="predict")

    assert count_synchronisations(step, torch.device("cuda")).total() == 1
