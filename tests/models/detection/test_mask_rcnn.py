"""Our Mask R-CNN against mmdet's, with the same weights and the same samples."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.models.task_modules import RandomSampler
from mmdet.structures.mask import BitmapMasks, PolygonMasks
from mmdet.structures.mask.mask_target import mask_target_single
from mmengine import ConfigDict
from tiny_detectors import batch, losses_and_gradients, tiny_config, twins
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from densevit.benchmark.operations import Observer
from densevit.benchmark.synchronisations import count_synchronisations
from densevit.configure.overrides import dicts_in
from densevit.engine.compilation import compiled_parts
from densevit.errors import UserError
from densevit.models.build import build_model
from densevit.models.detection import box_head, sampling
from densevit.models.detection.mask_head import mask_targets

FEW = {
    "model.train_cfg.rpn_proposal.nms_pre": 300,
    "model.train_cfg.rpn_proposal.max_per_img": 200,
    "model.train_cfg.rpn.sampler.num": 40,
    "model.train_cfg.rcnn.sampler.num": 48,
    "model.test_cfg.rpn.nms_pre": 100,
    "model.test_cfg.rpn.max_per_img": 60,
    "model.test_cfg.rcnn.max_per_img": 25,
}
USUAL = {
    "mpvit": {},
    "mmdet's matching": {
        "model.train_cfg.rpn.assigner.min_pos_iou": 0.3,
        "model.train_cfg.rcnn.assigner.match_low_quality": True,
        "model.data_preprocessor.pad_mask": True,
    },
    "too few to fill the samples": {
        "model.train_cfg.rpn.sampler.num": 10**5,
        "model.train_cfg.rcnn.sampler.num": 512,
        "model.train_cfg.rcnn.sampler.add_gt_as_proposals": False,
        "model.train_cfg.rpn_proposal.min_bbox_size": 30,
    },
    "class-agnostic": {
        "model.roi_head.bbox_head.reg_class_agnostic": True,
        "model.roi_head.mask_head.class_agnostic": True,
        "model.roi_head.mask_head.upsample_cfg": dict(type="nearest", scale_factor=2),
        "model.roi_head.bbox_head.loss_bbox.type": "SmoothL1Loss",
        "model.train_cfg.rcnn.soft_mask_target": True,
    },
    "boxes only": {"model.roi_head.mask_head": None, "model.roi_head.mask_roi_extractor": None},
}
UNUSUAL = {
    "unusual": {
        "model.train_cfg.rpn.allowed_border": 0,
        "model.train_cfg.rpn_proposal.nms.split_thr": 10,
        "model.test_cfg.rpn.nms.max_num": 50,
        "model.train_cfg.rcnn.sampler.neg_pos_ub": 2,
    }
}
settings = pytest.mark.parametrize("setting", USUAL | UNUSUAL)


def models(setting="mpvit"):
    return twins(tiny_config(options=FEW | (USUAL | UNUSUAL)[setting]))


def draw_in_order(monkeypatch, last_first):
    """Both samplers take the first candidates, which lie on the finest map's border, or the last."""

    def keys(matches):
        rising = torch.linspace(0, 1, matches.shape[1], device=matches.device).expand_as(matches)
        return rising if last_first else 1 - rising

    monkeypatch.setattr(sampling, "random_keys", keys)
    monkeypatch.setattr(
        RandomSampler, "random_choice", lambda _, pool, n: pool[-n:] if last_first else pool[:n]
    )


def assert_same_training(ours, stock, make_batch):
    (losses, gradients), expected = (losses_and_gradients(model, make_batch()) for model in (ours, stock))
    assert_close(losses, expected[0], rtol=1e-5, atol=1e-6)
    for name, gradient in expected[1].items():
        assert (gradients[name] - gradient).norm() <= 1e-4 * gradient.norm(), name


@settings
@pytest.mark.parametrize(("counts", "last_first"), [((9, 2), False), ((14, 0, 5), True)])
def test_losses_and_gradients_equal_mmdets(monkeypatch, setting, counts, last_first):
    draw_in_order(monkeypatch, last_first)
    ours, stock = models(setting)
    assert (
        ours.rpn_head.supports_batched_loss() == ours.roi_head.supports_batched_loss() == (setting in USUAL)
    )
    assert_same_training(ours, stock, lambda: batch(counts))


def test_matching_a_few_objects_at_a_time_gives_mmdets_losses(monkeypatch):
    draw_in_order(monkeypatch, True)
    monkeypatch.setattr(sampling, "PAIRS_AT_ONCE", 1000)
    assert_same_training(*models("mmdet's matching"), lambda: batch((14, 0, 5)))


@pytest.mark.parametrize("name", ["mpvit_maskrcnn_coco", "mpvit_small_retinanet_coco"])
def test_a_crowded_image_never_makes_a_tensor_of_all_its_objects_and_anchors(monkeypatch, name):
    monkeypatch.setattr(sampling, "PAIRS_AT_ONCE", 2**18)
    model = build_model(tiny_config(name, FEW if "maskrcnn" in name else None))
    data, sizes = batch((2000,)), []

    def note(operator, args, kwargs, result):
        sizes.extend(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))

    with Observer(note):
        assert losses_and_gradients(model, data)[0]["loss"].isfinite()
    assert max(sizes) < 2**20  # there are over 6,000 anchors, and 30,000 pixels in a mask


@given(st.integers(0, 10**6), st.integers(1, 9))
def test_mask_targets_equal_mmdets_at_borders_and_outside_the_objects_boxes(seed, count):
    torch.manual_seed(seed)
    masks = BitmapMasks(torch.randint(2, (4, 23, 31), dtype=torch.uint8).numpy(), 23, 31)
    corners = 40 * torch.rand(count, 2) - 6
    boxes, matched = torch.cat([corners, corners + 15 * torch.rand(count, 2)], 1), torch.randint(4, (count,))
    settings = ConfigDict(mask_size=5, soft_mask_target=True)
    expected = mask_target_single(boxes.clone(), matched, masks, settings)
    assert_close(mask_targets(boxes, matched, masks, settings, boxes.device), expected)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_polygons_give_mmdets_losses(monkeypatch):
    def with_triangles():
        data = batch((4, 3))
        for image in data["data_samples"]:
            outlines = [
                [np.array(box)[[0, 1, 2, 1, 0, 3]]] for box in image.gt_instances.bboxes.tensor.tolist()
            ]
            image.gt_instances.masks = PolygonMasks(outlines, *image.img_shape)
        return data

    draw_in_order(monkeypatch, False)
    assert_same_training(*models(), with_triangles)


@settings
@pytest.mark.parametrize("rescale", [True, False])
@torch.no_grad()
def test_detections_equal_mmdets(setting, rescale):
    def detect(model):
        data = model.eval().data_preprocessor(batch((0, 0)))
        return [
            image.pred_instances for image in model.predict(data["inputs"], data["data_samples"], rescale)
        ]

    for found, expected in zip(*map(detect, models(setting)), strict=True):
        assert len(expected) == 25
        assert set(found.keys()) == set(expected.keys())
        assert_close((found.labels, found.scores), (expected.labels, expected.scores))
        assert_close(found.bboxes, expected.bboxes, rtol=0, atol=1e-3)
        if "masks" in expected:
            assert found.masks.dtype == torch.bool
            assert (found.masks != expected.masks).sum() <= 1e-4 * expected.masks.sum()


@pytest.mark.parametrize(("first", "most"), [(30, 4096), (5, 10), (4096, 4096)])
@pytest.mark.parametrize(("threshold", "cap"), [(0.0, 25), (0.0, 500), (0.3, 500)])
@torch.no_grad()
def test_detections_do_not_depend_on_how_many_candidates_are_tried(monkeypatch, first, most, threshold, cap):
    monkeypatch.setattr(box_head, "FIRST_CANDIDATES", first)
    monkeypatch.setattr(box_head, "MAX_CANDIDATES", most)
    results = []
    for model in models("boxes only"):
        model.roi_head.test_cfg.update(score_thr=threshold, max_per_img=cap)
        model.rpn_head.test_cfg.update(nms_pre=8)  # so that the images differ in their numbers of proposals
        results.append([image.pred_instances.to_dict() for image in model.eval().test_step(batch((0, 0)))])
    assert len(results[1][0]["labels"]) > 5
    assert_close(*results, rtol=1e-5, atol=1e-3)


def test_the_parts_drop_into_cascade_mask_rcnn(monkeypatch):
    few = {key: value for key, value in FEW.items() if "rcnn.sampler" not in key}
    config = tiny_config("mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py", few)
    for part in dicts_in(config.model):
        if part.get("type") in ("RPNHead", "SingleRoIExtractor", "Shared2FCBBoxHead", "FCNMaskHead"):
            part["type"] = f"densevit.{part['type']}"
        if "allowed_border" in part:
            part["allowed_border"] = -1
    draw_in_order(monkeypatch, False)
    ours, stock = twins(config)
    with torch.no_grad():
        found, expected = (model.eval().test_step(batch((0,)))[0].pred_instances for model in (ours, stock))
    assert_close(found.bboxes, expected.bboxes, rtol=0, atol=1e-3)
    assert (found.masks != expected.masks).sum() <= 1e-4 * expected.masks.sum()
    assert_same_training(ours.train(), stock.train(), lambda: batch((5, 2)))


def test_without_detections_the_masks_are_empty():
    model = build_model(tiny_config(options={"model.test_cfg.rcnn.score_thr": 1.0})).eval()
    assert [image.pred_instances.masks.shape for image in model.test_step(batch((0,)))] == [(0, 130, 212)]


@pytest.mark.parametrize("smallest_proposal", [0, 10**4])
def test_a_batch_without_objects_gives_every_parameter_a_gradient(smallest_proposal):
    options = FEW | {"model.train_cfg.rpn_proposal.min_bbox_size": smallest_proposal}
    losses, gradients = losses_and_gradients(build_model(tiny_config(options=options)), batch((0, 0)))
    assert losses["loss_mask"] == losses["loss_bbox"] == losses["loss_rpn_bbox"] == 0 < losses["loss"]
    assert all(value.isfinite().all() for value in (losses | gradients).values())


def test_non_finite_maps_give_a_loss_that_can_be_skipped():
    ours, _ = models()
    ours.neck.fpn_convs[1].conv.bias.data[0] = torch.nan
    assert losses_and_gradients(ours, batch((6, 6)))[0]["loss"].isnan()
    assert all(image.pred_instances.bboxes.isfinite().all() for image in ours.eval().test_step(batch((0,))))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_mixed_precision_keeps_positions_exact(monkeypatch, device):
    draw_in_order(monkeypatch, False)
    ours, _ = models()
    exact, _ = losses_and_gradients(ours, batch((9, 2)))
    ours.to(device)
    with torch.autocast(device, torch.bfloat16):
        losses, gradients = losses_and_gradients(ours, batch((9, 2)))
        with torch.no_grad():
            found = ours.eval().test_step(batch((0,)))[0].pred_instances
    assert_close(losses["loss"].cpu(), exact["loss"], rtol=0.05, atol=0)
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert found.bboxes.dtype == found.scores.dtype == torch.float32


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_step_waits_rarely_at_any_batch_size(device):
    ours = models()[0].to(device)
    for counts in [(9, 2), (0, 0), (3, 0, 1, 8, 2, 5)]:
        data = batch(counts)
        waits = count_synchronisations(lambda data=data: losses_and_gradients(ours, data), device)
        assert waits.total() <= 6, waits
    with torch.no_grad():
        waits = count_synchronisations(lambda: ours.eval().test_step(batch((0, 0))), device)
    assert waits.total() <= 9, waits


def test_heads_and_losses_trace_whole(monkeypatch):
    draw_in_order(monkeypatch, False)
    ours, stock = models()
    parts = list(compiled_parts(ours))
    assert len(parts) == 5
    for module, name in parts:
        setattr(
            module, name, torch.compile(getattr(module, name), backend="eager", fullgraph=True, dynamic=True)
        )
    assert_same_training(ours, stock, lambda: batch((9, 2)))


def test_sampling_is_uniform_within_its_quotas():
    matches = torch.tensor([0, 1, 0, 2] + [sampling.BACKGROUND] * 6 + [sampling.IGNORED] * 2).expand(4000, -1)
    chosen, matched = sampling.sample(RandomSampler(num=4, pos_fraction=0.25), matches)
    assert ((matched >= 0) == torch.tensor([True, False, False, False])).all()
    shares = chosen.flatten().bincount(minlength=12) / len(matches)
    assert_close(shares, torch.tensor([1 / 4] * 4 + [3 / 6] * 6 + [0] * 2), rtol=0.1, atol=0)


def test_another_roi_layer_is_refused_with_the_remedy():
    with pytest.raises(UserError, match="use mmdet's SingleRoIExtractor"):
        build_model(tiny_config(options={"model.roi_head.bbox_roi_extractor.roi_layer.pool_mode": "max"}))
