"""Our training steps beside mmseg's, from the same random state."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from labelled import build
from mmcv.transforms import Compose
from mmengine.dataset import pseudo_collate
from mmengine.registry import DefaultScope
from mmseg.datasets import transforms
from mmseg.models import SegDataPreProcessor
from mmseg.registry import TRANSFORMS

import densevit
from densevit.configure.loading import load_config
from densevit.tasks.segmentation.fast_steps import with_fast_steps

STEPS = ("RandomCrop", "RandomFlip", "PhotoMetricDistortion", "PackSegInputs")
seeds, sides = st.integers(0, 2**31), st.integers(2, 90)  # mmseg cannot pack a flipped line of pixels


def both(steps, sample, seed):
    """What ours and mmseg's make of a sample. They must also draw as many random numbers."""
    results, following = [], []
    for prefix in ("densevit.", ""):
        with DefaultScope.overwrite_default_scope("mmseg"):
            pipeline = Compose([dict(step, type=prefix + step["type"]) for step in steps])
        np.random.seed(seed)
        results.append(pipeline(deepcopy(sample)))
        following.append(np.random.random())
    assert following[0] == following[1]
    return results


def assert_same_samples(ours, theirs):
    assert ours.metainfo == theirs.metainfo and set(ours.keys()) == set(theirs.keys())
    for name, field in theirs.items():
        torch.testing.assert_close(getattr(ours, name).data, field.data, rtol=0, atol=0)


def blocks(random, size, values, dtype):
    """A label map with large areas."""
    coarse = random.choice(values, (3, 3)).astype(dtype)
    return coarse[np.ix_(*(np.arange(side) * 3 // side for side in size))]


@settings(max_examples=200)
@given(
    seeds,
    st.tuples(sides, sides),
    st.tuples(sides, sides),
    st.sampled_from([0.5, 0.75, 1.0]),
    st.sampled_from(
        [
            (np.uint8, [0, 0, 1, 255], 255),
            (np.uint8, [255, 255, 255, 7], 255),
            (np.uint16, [0, 255, 300, 65535], 65535),
            (np.int64, [-1, -2, 3, 2**40], -1),
        ]
    ),
    st.sampled_from([np.uint8, np.uint8, np.float32]),
    st.integers(1, 90),
)
def test_any_sample_equals_mmsegs(seed, size, crop, ratio, encoding, pixels, delta):
    random, (dtype, values, ignored) = np.random.default_rng(seed), encoding
    sample = dict(
        img=random.integers(0, 256, (*size, 3)).astype(pixels),
        gt_seg_map=blocks(random, size, values, dtype),
        gt_edge_map=blocks(random, size, [0, 1], np.uint8),
        seg_fields=["gt_seg_map", "gt_edge_map"],
    )
    steps = [
        dict(type="RandomCrop", crop_size=crop, cat_max_ratio=ratio, ignore_index=ignored),
        dict(type="RandomFlip", prob=0.75, direction=["horizontal", "vertical", "diagonal"]),
        dict(type="PhotoMetricDistortion", brightness_delta=delta, hue_delta=delta, contrast_range=(0.1, 3)),
        dict(type="PackSegInputs"),
    ]
    ours, theirs = both(steps, sample, seed)
    torch.testing.assert_close(ours["inputs"], theirs["inputs"], rtol=0, atol=0)
    assert_same_samples(ours["data_samples"], theirs["data_samples"])


@pytest.mark.parametrize("channels", [(), (1,), (4,), (6,)])
def test_other_channels_flip_and_pack_as_in_mmseg(channels):
    sample = dict(img=np.random.default_rng(0).integers(0, 256, (5, 7, *channels), np.uint8))
    ours, theirs = both([dict(type="RandomFlip", prob=1.0), dict(type="PackSegInputs")], sample, 0)
    assert torch.equal(ours["inputs"], theirs["inputs"])


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(1, 8)), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([dict(size=(8, 9)), dict(size_divisor=1), dict(size_divisor=5)]),
    st.sampled_from([{}, dict(mean=[120, 110, 100], std=[50, 60, 70]), dict(mean=[0.5] * 3, std=[58.4] * 3)]),
    st.fixed_dictionaries(
        dict(bgr_to_rgb=st.booleans(), pad_val=st.integers(-1, 1), seg_pad_val=st.sampled_from([255, 65535]))
    ),
    st.sampled_from(["train", "test", "padded test"]),
    st.sampled_from([1, 3]),
    st.booleans(),
)
def test_any_batch_is_preprocessed_as_in_mmseg(sizes, equal, rule, scaling, options, mode, channels, depth):
    random = np.random.default_rng(0)
    samples = [
        dict(
            img=random.integers(0, 256, (*size, channels), np.uint8),
            gt_seg_map=random.integers(0, 256, size, np.uint8),
            **dict(gt_depth_map=random.random(size)) if depth else {},
        )
        for size in (sizes if mode == "train" and not equal else sizes[:1] * len(sizes))
    ]
    options = dict(options, **rule, **scaling, test_cfg=rule if mode == "padded test" else None)
    pack = densevit.registry.TRANSFORMS.build(
        dict(type="densevit.PackSegInputs", byte_labels=mode == "train")
    )
    batch = pseudo_collate([pack(sample) for sample in samples])
    preprocessor = densevit.SegDataPreProcessor(**options)
    stock = pseudo_collate([transforms.PackSegInputs()(sample) for sample in samples])
    theirs = SegDataPreProcessor(**options)(stock, mode == "train")
    for _ in range(2):  # the batch is left as it was
        ours = preprocessor(batch, mode == "train")
        torch.testing.assert_close(ours["inputs"], theirs["inputs"], rtol=0, atol=0)
        assert channels == 1 or ours["inputs"].is_contiguous(memory_format=torch.channels_last)
        for pair in zip(ours["data_samples"], theirs["data_samples"], strict=True):
            assert_same_samples(*pair)


def test_a_test_batch_of_several_sizes_is_refused():
    with pytest.raises(densevit.errors.UserError, match="batch_size to 1"):
        densevit.SegDataPreProcessor()(dict(inputs=[torch.zeros(3, 4, 4), torch.zeros(3, 4, 5)]))


@pytest.mark.parametrize("data", ["ade", "camvid"])
def test_real_batches_reach_the_model_as_mmsegs_do(shared, data):
    config = load_config("mpvit_upernet_ade20k")
    dataset = config.train_dataloader.dataset
    dataset.data_root = str(shared / "data" / data)
    if data == "camvid":
        dataset.update(reduce_zero_label=False, ignored_values=[11], metainfo=dict(classes=[*"abcdefghijk"]))
        dataset.data_prefix = dict(img_path="images/train", seg_map_path="annotations/train")
    for step in dataset.pipeline[2:]:
        step.type = step.type.removeprefix("densevit.")
    options = {key: value for key, value in config.model.data_preprocessor.items() if key != "type"}
    results = []
    for loader, preprocessor in (
        (with_fast_steps(config), densevit.SegDataPreProcessor),
        (config.train_dataloader, SegDataPreProcessor),
    ):
        source = build("mmseg", **loader["dataset"])
        np.random.seed(0)
        results.append(preprocessor(**options)(pseudo_collate([source[n % 8] for n in range(16)]), True))
    ours, theirs = results
    assert torch.equal(ours["inputs"], theirs["inputs"])
    for pair in zip(ours["data_samples"], theirs["data_samples"], strict=True):
        assert_same_samples(*pair)


def test_a_stock_config_gets_our_steps_and_labels_that_its_preprocessor_takes(monkeypatch):
    config = load_config("mmseg::upernet/upernet_r18_4xb4-80k_ade20k-512x512.py")
    stock = deepcopy(config.train_dataloader.dataset.pipeline)
    assert with_fast_steps(config)["dataset"]["pipeline"] == [
        dict(step, type=f"densevit.{step.type}") if step.type in STEPS else step for step in stock
    ]
    assert config.train_dataloader.dataset.pipeline == stock
    config.model.data_preprocessor.type = "densevit.SegDataPreProcessor"
    monkeypatch.setitem(TRANSFORMS.module_dict, "RandomCrop", type("UsersOwn", (transforms.RandomCrop,), {}))
    *_, crop, _, _, pack = with_fast_steps(config)["dataset"]["pipeline"]
    assert crop["type"] == "RandomCrop" and pack["byte_labels"]


def test_steps_in_another_scope_are_kept():
    config = load_config("mpvit_upernet_ade20k")
    config.train_dataloader.dataset.update(_scope_="mmdet", pipeline=[dict(type="RandomFlip", prob=0.5)])
    assert with_fast_steps(config) == config.train_dataloader
