"""What `init` makes of the sizes of images and objects, and of --size, --epochs and --augment."""

import re

import numpy as np
import pytest
from labelled import bands, coco, init, photo, save, split_of, write_coco, write_pairs
from mmengine.registry import DefaultScope

import densevit
from densevit.adapt.checks import survey_config
from densevit.adapt.framing import choose_framing
from densevit.adapt.probing import build_on_meta
from densevit.configure.loading import load_config
from densevit.configure.parts import type_name
from densevit.tasks import task_of
from densevit.tasks.base import Extents, Recipe

RULE = Recipe(0, 0, (1, 1, 1), (0, 0), detail=(5, 24))


def step(config, split, name):
    pipeline = config[f"{split}_dataloader"].dataset.pipeline
    return next((each for each in pipeline if type_name(each) == name), None)


def sample(config, split):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        return split_of(config, split)[0]


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.fixture
def boxes(tmp_path):
    write_coco(tmp_path / "data", coco(count=5))
    return tmp_path / "data"


@pytest.fixture
def masks(tmp_path):
    write_pairs(tmp_path / "data", bands([0, 1]), count=5)
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("image", "thing", "zoom", "is_tiled"),
    [
        ((1024, 1024), 500, 0.5, False),  # the config's own scale
        ((1024, 1024), 32, 0.75, False),  # small things stay large enough
        ((1024, 1024), 8, 1, False),
        ((512, 512), 2.5, 2, False),  # thin ones are enlarged
        ((512, 512), 1, 2, False),
        ((28, 28), 10, 8, False),
        ((4096, 4096), 2000, 0.125, False),
        ((4096, 6000), 3, 1, True),  # at its own resolution
        ((8000, 8000), 60, 0.5, True),
    ],
)
def test_the_scale_follows_the_images_and_the_things_in_them(image, thing, zoom, is_tiled):
    framing = choose_framing(Extents(np.array([image]), [(0, 0, thing)]), RULE, 512, None)
    assert (framing.zoom, framing.scale is None) == (zoom, is_tiled)


def test_small_things_are_measured_in_the_resized_image(boxes, capsys):
    for size in (128, 256):
        densevit.init("detection", boxes.parent / f"{size}.py", data_root=boxes, size=size)
    small, large = map(int, re.findall(r"small things measure (\d+)", capsys.readouterr().out))
    assert large == pytest.approx(2 * small, abs=1)


def test_one_thin_class_among_many_enlarges_less():
    things = [(0, label, size) for label, size in enumerate([2.5, 40, 40, 40])]
    assert choose_framing(Extents(np.array([(512, 512)]), things), RULE, 512, None).zoom == 1.25


@pytest.mark.parametrize(("size", "window", "batch"), [(384, (256, 384), 3), (960, (256, 256), 4)])
def test_a_light_model_is_tested_as_it_is_trained(masks, size, window, batch):
    config = densevit.init("segmentation", masks.parent / "new.py", data_root=masks, size=size)
    config = load_config(config)
    assert step(config, "train", "RandomWindow").crop_size == window
    assert config.model.test_cfg.get("crop_size") == (window if size > 512 else None)
    assert config.train_dataloader.batch_size == batch


def test_a_stripe_is_as_wide_as_it_is(tmp_path):
    write_pairs(tmp_path / "data", bands([0] * 7 + [1] + [0] * 8), count=5)
    config = init("segmentation", tmp_path / "data")
    things = task_of(config).extents(survey_config(config, ["train"])[0][0]).things
    assert {size for _, label, size in things if label == 1} == {3}


@pytest.mark.parametrize(
    "start",
    ["detection", "swin_maskrcnn_coco", "detr_r50_coco", "rfdetr_nano_coco", "mmdet::ssd/ssd300_coco.py"],
)
def test_size_and_epochs_for_detectors(boxes, start):
    config = init(start, boxes, "--size", "96", "--epochs", "30")
    assert max(sample(config, "val")["inputs"].shape) == max(sample(config, "train")["inputs"].shape) == 96
    assert config.train_cfg.max_iters == config.param_scheduler[-1].end == 30  # four images, in one batch


@pytest.mark.parametrize("start", ["segmentation", "swin_upernet_ade20k"])
def test_size_for_segmentors(masks, start):
    config = init(start, masks, "--size", "96")
    assert sample(config, "val")["inputs"].shape == sample(config, "train")["inputs"].shape == (3, 64, 96)
    assert config.model.data_preprocessor.size == (64, 96)
    assert step(config.copy(), "val", "Resize").scale in [
        v.scale for v in config.tta_pipeline[1].transforms[0]
    ]


def test_sizes_in_options_are_kept(masks):
    config = init("swin_upernet_ade20k", masks, "--cfg-options", "crop_size=96,96")
    assert step(config, "train", "RandomCrop").crop_size == config.model.data_preprocessor.size == (96, 96)


def test_size_and_switches_for_a_classifier(tmp_path):
    for number in range(10):
        save(photo(seed=number), tmp_path / "data" / "ab"[number % 2] / f"{number}.png")
    config = init("deit_tiny_imagenet", tmp_path / "data", "--size", "64", "--augment", "none")
    assert sample(config, "val")["inputs"].shape == (3, 64, 64)
    assert sample(config, "train")["inputs"].equal(sample(config, "train")["inputs"])


@pytest.mark.parametrize("start", ["detection", "detr_r50_coco", "rfdetr_nano_coco"])
def test_without_augmentation_training_sees_what_testing_does(boxes, start):
    config = init(start, boxes, "--size", "96", "--augment", "none")
    pipeline = config.val_dataloader.dataset.pipeline
    with DefaultScope.overwrite_default_scope("mmdet"):
        tested = split_of(config, "train", pipeline=pipeline)[0]["inputs"]
    difference = (sample(config, "train")["inputs"].float() - tested)[:, 2:-2, 2:-2]
    assert difference.abs().max() <= 2


@pytest.mark.parametrize("start", ["detection", "rfdetr_nano_coco"])
def test_rotation_without_mirrors(boxes, start):
    config = init(start, boxes, "--augment", "rotate", "no-mirror")
    assert step(config, "train", "RandomWindow").rotate
    assert step(config, "train", "RandomFlip").prob == 0
    assert len(sample(config, "train")["data_samples"].gt_instances) <= 2


@pytest.mark.parametrize("backbone", ["dinov2_base_registers", "swin_tiny"])
def test_a_light_model_takes_another_backbone(boxes, backbone):
    config = init("detection", boxes, "--backbone", backbone)
    model = build_on_meta(config.model, "mmdet")
    assert model.decoder.mix[0].in_features == sum(model.backbone.out_channels)
    assert config.optim_wrapper.paramwise_cfg.custom_keys.backbone.lr_mult < 0.1


def test_new_layers_get_ten_times_the_rate(masks):
    rules = init("swin_upernet_ade20k", masks).optim_wrapper.paramwise_cfg.custom_keys
    assert {name for name, rule in rules.items() if rule.get("lr_mult") == 10} == {
        "decode_head",
        "auxiliary_head",
    }


def test_a_stock_config_starts_from_its_own_trained_model(boxes, tmp_path):
    stock = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
    assert "/retinanet_r50_fpn_1x_coco_2020" in init(stock, boxes).load_from
    write_coco(tmp_path / "other", coco(count=5))
    assert init(stock, tmp_path / "other", "--cfg-options", "model.backbone.depth=101").load_from is None


def test_the_detector_keeps_its_mask_head_only_for_data_with_masks(boxes, tmp_path):
    assert init("detection", boxes).model.mask_head
    content = coco(count=5)
    for each in content["annotations"]:
        del each["segmentation"]
    write_coco(tmp_path / "bare", content)
    assert "mask_head" not in init("detection", tmp_path / "bare").model


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--size", "8"], "from 32 to"),
        (["--epochs", "0"], "--epochs"),
        (["--augment", "none", "rotate"], "not both"),
    ],
)
def test_mistakes(masks, flags, message):
    with pytest.raises(SystemExit, match=message):
        init("segmentation", masks, *flags)
