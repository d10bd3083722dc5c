"""Losses beside cross-entropy: mmseg's values where right, and nothing learnt from ignored pixels."""

import pytest
import torch
from mmengine import Config
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torchvision.ops import sigmoid_focal_loss

from densevit.tasks.segmentation.mending import mend_segmentor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DICE = [
    dict(type="DiceLoss"),
    dict(type="DiceLoss", use_sigmoid=False),
    dict(type="mmseg.DiceLoss", naive_dice=True, loss_weight=3.0),
]
OVERLAPS = [*DICE, dict(type="TverskyLoss"), dict(type="LovaszLoss", reduction="none")]
LOSSES = [*OVERLAPS, dict(type="HuasdorffDisstanceLoss")]


def loss_of(loss, logits, labels, kind="densevit.FCNHead", mend=False, **options):
    head = dict(type=kind, in_channels=2, channels=2, num_classes=max(logits.shape[1], 2), loss_decode=loss)
    config = Config(dict(model=dict(decode_head=dict(head, out_channels=logits.shape[1], **options))))
    if mend:
        mend_segmentor(config)
    with DefaultScope.overwrite_default_scope("mmseg"):
        head = MODELS.build(config.model.decode_head)
    logits = logits.clone().requires_grad_()
    losses = head.loss_by_feat(logits, [SegDataSample(gt_sem_seg=PixelData(data=x[None])) for x in labels])
    total = sum(value.mean() for name, value in losses.items() if name.startswith("loss"))
    return total, torch.autograd.grad(total, logits)[0]


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_without_ignored_pixels_the_values_are_mmsegs(loss):
    given = loss, torch.randn(2, 3, 9, 8), torch.randint(3, (2, 9, 8))
    torch.testing.assert_close(loss_of(*given), loss_of(*given, "FCNHead"))


@pytest.mark.parametrize("loss", LOSSES, ids=str)
@pytest.mark.parametrize("head", [{}, dict(kind="FCNHead", mend=True)], ids=["ours", "stock"])
@pytest.mark.parametrize("ignored", [255, 65535])
def test_ignored_pixels_count_as_if_cut_off(loss, head, ignored):
    logits, labels = torch.randn(2, 3, 9, 8), torch.randint(3, (2, 9, 8))
    labels[:, 6:] = ignored
    value, gradient = loss_of(loss, logits, labels, ignore_index=ignored, **head)
    assert gradient[:, :, :6].any() and not gradient[:, :, 6:].any()
    if loss in OVERLAPS:
        cut = loss_of(loss, logits[:, :, :6], labels[:, :6], "FCNHead")
        torch.testing.assert_close((value, gradient[:, :, :6]), cut)


@pytest.mark.parametrize("loss", LOSSES, ids=str)
def test_a_batch_that_is_all_ignored_teaches_nothing(loss):
    value, gradient = loss_of(loss, torch.randn(2, 3, 4, 4), torch.full((2, 4, 4), 255))
    assert value.isfinite() and not gradient.any()


@pytest.mark.parametrize("loss", [*DICE, dict(type="TverskyLoss")], ids=str)
def test_one_channel_learns_class_one(loss):
    labels = torch.randint(2, (2, 9, 8))
    _, gradient = loss_of(loss, torch.zeros(2, 1, 9, 8), labels, threshold=0.5)
    assert torch.equal(gradient[:, 0] < 0, labels == 1)


@pytest.mark.parametrize("channels", [1, 3])
def test_focal_loss_is_torchvisions(channels):
    logits, labels = torch.randn(2, channels, 9, 8, requires_grad=True), torch.randint(2, (2, 9, 8))
    labels[:, :3] = 255
    masks = torch.stack([labels == label for label in ([1] if channels == 1 else range(3))], 1).float()
    expected = (sigmoid_focal_loss(logits, masks, 0.3, 1.5) * (labels != 255)[:, None]).mean()
    found = loss_of(
        dict(type="FocalLoss", alpha=0.3, gamma=1.5), logits.detach(), labels, "FCNHead", mend=True
    )
    torch.testing.assert_close(found, (expected, torch.autograd.grad(expected, logits)[0]))
