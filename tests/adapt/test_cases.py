"""The shared folders that were once read wrongly or refused. Each one's docstring gives its right result."""

import runpy

import numpy as np
import pytest
from labelled import init, perfect_scores, split_of
from sources import DETECTOR, SEGMENTOR, asked, infos, label_maps, stems

from densevit.adapt.checks import survey_config
from densevit.configure.overrides import dicts_in

COLOURS = ["background", "red", "blue"]


@pytest.fixture(scope="module")
def cases(shared):
    return runpy.run_path(str(shared / "cases/make_cases.py"))


@pytest.fixture
def make(cases, tmp_path):
    def make(name):
        cases["CASES"][name](tmp_path / name)
        return tmp_path / name

    return make


def counts(config):
    """Images and objects of each split."""
    splits, findings = survey_config(config, ("train", "val"))
    assert not findings.faults
    return [(len(split.survey.samples), split.survey.amounts.total()) for split in splits]


@pytest.mark.parametrize("name", ["yolo_boxes", "images_in_subfolder", "all_crowds", "doubled_objects"])
def test_two_objects_in_each_image(make, name):
    config = init(DETECTOR, make(name))
    assert (config.metainfo.classes, counts(config)) == (["red", "blue"], [(16, 32), (6, 12)])
    assert not any(each["iscrowd"] for info in infos(config) for each in info["objects"])
    assert perfect_scores(split_of(config, "val"))["coco/bbox_mAP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "classes"),
    [
        ("numbers_after_names", COLOURS),
        ("void_is_background", ["Void", "Red", "Blue"]),
        ("palette_and_rgb", ["class 0", "class #c81e1e", "class #1e1ec8"]),
        ("ones_and_255s", ["no", "yes", "yes"]),
        *(
            (name, COLOURS)
            for name in (
                "rgb_in_11_bits",
                "thermal",
                "bands_as_pages",
                "ink_on_transparency",
                "sideways_tiff",
            )
        ),
    ],
)
def test_each_pixel_has_its_class(cases, make, name, classes):
    config = init(SEGMENTOR, make(name))
    maps, names = label_maps(config), np.array(config.metainfo.classes)
    assert (len(maps), set(names)) == (22, set(classes))
    for seed, labels in maps.items():
        np.testing.assert_array_equal(names[labels], np.array(classes)[cases["scene"](seed)[1]])


@pytest.mark.parametrize(
    ("name", "images", "classes", "folder"),
    [
        ("suffixed_names", 12, 3, "photos"),
        ("soft_masks", 12, 2, "images"),
        ("instance_masks", 12, 2, "PNGImages"),
        ("second_mask_folder", 9, 3, "images"),
        ("places_not_splits", 40, 3, "images"),
        ("linked_folder", 30, 3, "images"),
        ("mixed_sizes", 22, 3, "images"),
    ],
)
def test_all_photos_are_used_once(make, name, images, classes, folder):
    config = init(SEGMENTOR, make(name))
    paths = [info["img_path"] for info in infos(config)]
    assert (len(paths), len(config.metainfo.classes)) == (images, classes)
    assert all(f"/{name}/{folder}/" in path for path in paths)


def test_instance_masks_train_a_detector(make):
    config = init(DETECTOR, make("instance_masks"))
    assert (len(config.metainfo.classes), np.sum(counts(config), 0).tolist()) == (1, [12, 33])


def test_two_label_folders(make):
    message, configs = asked(SEGMENTOR, make("two_label_folders"))
    assert [config.source.labels.split("/")[1] for config in configs] == ["1st_manual", "mask"]
    assert message.count("all alike") == 1


def test_split_lists(make):
    config = init(SEGMENTOR, make("split_lists"))
    found = [sorted(map(int, stems(config, split))) for split in ("train", "val", "test")]
    assert found == [list(range(12)), list(range(12, 16)), list(range(16, 20))]


def test_small_test_split(make):
    config = init(DETECTOR, make("small_test_split"))
    assert (config.train_cfg.max_iters, len(stems(config, "test"))) == (50 * 240 // 8, 2)


@pytest.mark.parametrize(
    ("name", "start"), [("copies_in_holdout", SEGMENTOR), ("copies_across_splits", DETECTOR)]
)
def test_no_picture_is_on_both_sides(make, name, start):
    config = init(start, make(name))
    train, val = ({stem.split()[0] for stem in stems(config, split)} for split in ("train", "val"))
    assert val
    assert not train & val


def test_header_in_class_list(make):
    config = init(SEGMENTOR, make("header_in_class_list"))
    assert config.metainfo.classes == COLOURS
    assert (label_maps(config)[0][:2] == 255).all()


def test_sided_classes(make):
    config = init(SEGMENTOR, make("sided_classes"))
    steps = dicts_in([config.train_dataloader, config.tta_pipeline])
    assert {step["prob"] for step in steps if "Flip" in step.get("type", "")} == {0}


def test_rotated_boxes(cases, make):
    x, y, w, h = cases["scene"](0)[2][0]
    box = infos(init(DETECTOR, make("rotated_boxes")))[0]["objects"][0]["bbox"]
    assert box == [x + (w - h) / 2, y + (h - w) / 2, h, w]


def test_rle_by_rows(make):
    with pytest.raises(SystemExit, match="runs go along rows"):
        init(DETECTOR, make("rle_by_rows"))
