"""Our segmentor and heads beside mmseg's, on the same weights."""

import copy
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import ConfigDict
from mmengine.registry import MODELS, DefaultScope
from mmengine.structures import PixelData
from mmseg.structures import SegDataSample
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.models.segmentation import segmentor
from densevit.ops import backend

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CLASSES = 5
CHANNELS = [8, 16, 16, 16]
CROSS_ENTROPY = dict(type="CrossEntropyLoss")


def build(config):
    with DefaultScope.overwrite_default_scope("mmseg"):
        return MODELS.build(ConfigDict(config))


def head_config(scope, kind="UPerHead", **options):
    inputs = dict(in_channels=CHANNELS, in_index=[0, 1, 2, 3]) if kind == "UPerHead" else dict(in_channels=16)
    defaults = dict(channels=6, num_classes=CLASSES, norm_cfg=dict(type="BN"))
    return dict(type=scope + kind, **inputs, **defaults | options)


def segmentor_config(scope, test_cfg, **options):
    return dict(
        type=scope + "EncoderDecoder",
        backbone=dict(type="densevit.MPViT", arch=dict(widths=(8, 8, 16, 16), depths=(1, 1, 1, 1))),
        decode_head=head_config(scope, **options),
        auxiliary_head=head_config(scope, "FCNHead", in_index=2, **options),
        test_cfg=test_cfg,
    )


def pair(config, *args, **options):
    ours, theirs = (build(config(scope, *args, **options)).double() for scope in ("densevit.", ""))
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def pyramid(height, width, batch=2):
    sizes = [(-(-height // stride), -(-width // stride)) for stride in (4, 8, 16, 32)]
    return [
        torch.randn(batch, c, *size).double().requires_grad_()
        for c, size in zip(CHANNELS, sizes, strict=True)
    ]


def labelled(height, width, batch=2, ignored=0.2):
    labels = torch.randint(CLASSES, (batch, 1, height, width))
    labels[torch.rand(labels.shape) < ignored] = 255
    return [SegDataSample(gt_sem_seg=PixelData(data=label)) for label in labels]


def assert_same_training_step(ours, theirs, maps, samples):
    results = []
    for head in (ours, theirs):
        torch.manual_seed(1)  # the same dropout
        losses = head.loss(maps, samples, {})
        total = sum(value for name, value in losses.items() if "loss" in name)
        gradients = torch.autograd.grad(total, [*maps, *head.parameters()], materialize_grads=True)
        results.append((losses, gradients, head.state_dict(), head.eval()(maps)))
    torch.testing.assert_close(results[0], results[1], check_dtype=False)
    with torch.no_grad():
        torch.testing.assert_close(ours(maps), results[1][3])


@given(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.sampled_from(["UPerHead", "FCNHead"]))
def test_heads_equal_mmsegs_at_any_size(height, width, align_corners, kind):
    ours, theirs = pair(head_config, kind, align_corners=align_corners)
    assert_same_training_step(ours, theirs, pyramid(height, width), labelled(height, width))


@pytest.mark.parametrize(
    "options",
    [
        dict(norm_cfg=None, act_cfg=dict(type="GELU"), pool_scales=(2, 5)),
        dict(conv_cfg=dict(type="ConvWS")),
        dict(loss_decode=dict(CROSS_ENTROPY, avg_non_ignore=True, loss_weight=0.4)),
        dict(loss_decode=[CROSS_ENTROPY, CROSS_ENTROPY, dict(type="densevit.DiceLoss", loss_weight=3.0)]),
        dict(loss_decode=dict(type="LovaszLoss", per_image=True)),
        dict(loss_decode=dict(CROSS_ENTROPY, use_sigmoid=True)),
        dict(sampler=dict(type="OHEMPixelSampler", thresh=0.2, min_kept=100)),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["auto", "plain"])
def test_head_options_equal_mmsegs(options, name):
    ours, theirs = (head.float() for head in pair(head_config, **options))
    with backend.using(name):
        assert_same_training_step(ours, theirs, [x.float() for x in pyramid(70, 45)], labelled(70, 45))


@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_class_weights_give_torchs_weighted_mean(ignored):
    weights = [0.5, 2.0, 1.0, 0.0, 3.0]
    head = build(head_config("densevit.", loss_decode=dict(CROSS_ENTROPY, class_weight=weights)))
    logits, samples = torch.randn(2, CLASSES, 6, 7), labelled(21, 26, ignored=ignored)
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
    full = F.interpolate(logits, (21, 26), mode="bilinear")
    expected = F.cross_entropy(full, labels, torch.tensor(weights), ignore_index=255)
    torch.testing.assert_close(head.loss_by_feat(logits, samples)["loss_ce"], expected)


@pytest.mark.parametrize("options", [{}, dict(avg_non_ignore=True), dict(class_weight=[1.0] * CLASSES)])
def test_a_crop_that_is_all_ignored_costs_nothing(options):
    head = build(head_config("densevit.", loss_decode=CROSS_ENTROPY | options))
    logits = torch.randn(2, CLASSES, 4, 4, requires_grad=True)
    loss = head.loss_by_feat(logits, labelled(16, 16, ignored=1.0))["loss_ce"]
    assert loss == 0
    assert not torch.autograd.grad(loss, logits)[0].any()


def test_a_head_of_real_width_equals_mmsegs_in_float32():
    ours, theirs = (head.float().eval() for head in pair(head_config, channels=256))
    maps = [x.float() for x in pyramid(201, 170, batch=1)]
    with torch.no_grad():
        expected = theirs(maps)
        assert (ours(maps) - expected).abs().max() < 1e-5 * expected.abs().max()


def test_a_batch_of_one_trains():
    head = build(head_config("densevit.")).double()
    head.loss(pyramid(64, 64, batch=1), labelled(64, 64, batch=1), {})["loss_ce"].backward()
    assert all(parameter.grad.isfinite().all() for parameter in head.parameters())
    assert head.psp_modules[0][1].conv.weight.grad.any()


@pytest.mark.parametrize(
    "test_cfg",
    [
        dict(mode="whole"),
        dict(mode="slide", crop_size=(40, 36), stride=(23, 36)),
        dict(mode="slide", crop_size=(32, 100), stride=(9, 50)),
    ],
)
@pytest.mark.parametrize("kept_windows", [0, 32])
def test_predictions_equal_mmsegs(test_cfg, kept_windows, monkeypatch):
    monkeypatch.setattr(segmentor, "KEPT_WINDOWS", kept_windows)
    ours, theirs = pair(segmentor_config, test_cfg)
    images = torch.randn(3, 3, 75, 62).double()
    metas = [
        dict(ori_shape=(131, 99)),
        dict(ori_shape=(20, 31), flip=True, flip_direction="horizontal", img_padding_size=(0, 5, 0, 9)),
        dict(ori_shape=(75, 62), flip=True, flip_direction="vertical", padding_size=(1, 2, 3, 4)),
    ]
    with torch.no_grad():
        results = []
        for model in (ours, theirs):
            model.eval().decode_head.conv_seg.bias.zero_()
            samples = [SegDataSample(metainfo=dict(meta, img_shape=(75, 62))) for meta in metas]
            results.append(model.predict(images, samples))
    for actual, expected in zip(*results, strict=True):
        assert torch.equal(actual.pred_sem_seg.data, expected.pred_sem_seg.data)
        torch.testing.assert_close(actual.seg_logits.data, expected.seg_logits.data)


@pytest.mark.parametrize(
    "read",
    [
        lambda sample: sample.to_dict()["seg_logits"]["data"],
        lambda sample: sample.cpu().seg_logits.data,
        lambda sample: copy.deepcopy(sample).seg_logits.data,
        lambda sample: pickle.loads(pickle.dumps(sample)).seg_logits.data,
    ],
)
def test_full_logits_wait_until_they_are_read(read):
    model = build(segmentor_config("densevit.", dict(mode="whole"))).eval()
    with torch.no_grad():
        (sample,) = model.predict(torch.randn(1, 3, 40, 50))
    sample.to_dict()
    assert "data" not in vars(sample.seg_logits)
    assert torch.equal(read(sample).argmax(0, keepdim=True), sample.pred_sem_seg.data)


def test_test_time_augmentation_equals_mmsegs():
    ours, theirs = pair(segmentor_config, dict(mode="whole"))
    views = [torch.randn(1, 3, side, side + 9).double() for side in (40, 64)]
    merged = []
    for model in (ours, theirs):
        predictions = []
        for view, flip in zip(views, (False, True), strict=True):
            meta = dict(ori_shape=(50, 61), img_shape=tuple(view.shape[2:]), img_path="a.jpg")
            sample = SegDataSample(metainfo=dict(meta, flip=flip, flip_direction="horizontal"))
            with torch.no_grad():
                predictions += model.eval().predict(view, [sample])
        merged += build(dict(type="SegTTAModel", module=model)).merge_preds([predictions])
    assert torch.equal(merged[0].pred_sem_seg.data, merged[1].pred_sem_seg.data)


def test_windows_that_leave_gaps_are_refused():
    model = build(segmentor_config("densevit.", dict(mode="slide", crop_size=(32, 32), stride=(40, 32))))
    with pytest.raises(UserError, match="stride"):
        model.predict(torch.randn(1, 3, 100, 100))


def test_loss_curve_follows_the_one_from_mmsegs_heads():
    ours, theirs = (model.float() for model in pair(segmentor_config, {}, dropout_ratio=0.0))
    batches = [(torch.randn(2, 3, 64, 72), labelled(64, 72)) for _ in range(4)] * 5
    curves = []
    for model in (ours, theirs):
        optimiser, curve = torch.optim.AdamW(model.parameters(), 1e-3), []
        for images, samples in batches:
            loss, _ = model.parse_losses(model.loss(images, samples))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.item())
        curves.append(curve)
    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert curves[0][-1] < curves[0][0]
