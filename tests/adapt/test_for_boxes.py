import json

import pytest
from labelled import coco, init, named_boxes, perfect_scores, photo, save, split_of, square, write_coco

from densevit.adapt.checks import check_config
from densevit.adapt.framing import Windows
from densevit.adapt.schedule import adapt_schedule
from densevit.adapt.wishes import Wishes
from densevit.configure.loading import load_config
from densevit.configure.overrides import add_confusion_matrix
from densevit.errors import UserError
from densevit.tasks import task_of

START = "mpvit_maskrcnn_coco"


@pytest.fixture
def root(tmp_path):
    return tmp_path / "export"


def cvat(root):
    for subset, count in dict(Train=4, Validation=1).items():
        write_coco(root, coco(count=count), f"annotations/instances_{subset}.json", f"images/{subset}")
    write_coco(root, coco([(1, "person")]), "annotations/person_keypoints_Train.json", "images/Train")


def cvat_task(root):
    write_coco(root, coco(count=5), "task/annotations/instances_default.json", "task/images/default")


def label_studio(root):
    content = coco([(0, "cat"), (1, "dog")], 5, "C:\\Users\\a\\AppData\\Local\\Temp\\tmp1\\images\\{}.jpg")
    content["images"][0]["file_name"] = "images\\0.jpg"
    content["images"][1]["file_name"] = "../../label-studio/data/export/images/1.jpg"
    write_coco(root, content, "result.json", "images", encoding="utf-8-sig")
    (root / "notes.json").write_text('{"categories": []}')


def roboflow(root, parent="pets"):
    for split, count, categories in (
        ("train", 4, [(1, "cat"), (2, "dog")]),
        ("valid", 1, [(2, "cat"), (1, "dog")]),
    ):
        content = coco(categories, count)
        children = [dict(category, supercategory=parent) for category in content["categories"]]
        content["categories"] = [dict(id=0, name=parent, supercategory="none"), *children]
        write_coco(root, content, f"{split}/_annotations.coco.json", split)


def roboflow_repeating_a_name(root):
    roboflow(root, parent="cat")


def labelme(root):
    content = coco(count=5, name="JPEGImages\\{}.jpg")
    content["categories"].insert(0, dict(id=0, name="_background_", supercategory=None))
    content["annotations"][0].update(id=0, segmentation=[[2, 4, 10, 12]])
    write_coco(root, content, "annotations.json", "JPEGImages")
    for number in range(5):
        save(photo((20, 20)), root / f"Visualization/{number}.jpg")


@pytest.mark.parametrize(
    "export", [cvat, cvat_task, label_studio, roboflow, roboflow_repeating_a_name, labelme]
)
def test_exports_are_read_as_they_are(root, export, capsys):
    export(root)
    before = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    config = init(START, root)
    train, val = split_of(config, "train"), split_of(config, "val")
    assert config.metainfo.classes == ["cat", "dog"]
    assert config.model.roi_head.bbox_head.num_classes == config.model.roi_head.mask_head.num_classes == 2
    assert (len(train), len(val)) == (4, 1)
    assert named_boxes(train) == named_boxes(val) == {2: "cat", 12: "dog"}
    assert train.get_data_info(0)["img_path"] != val.get_data_info(0)["img_path"]
    assert perfect_scores(val)["coco/bbox_mAP"] == pytest.approx(1)
    assert ("is held out" in capsys.readouterr().out) == (export in (cvat_task, label_studio, labelme))
    assert {path: path.read_bytes() for path in root.rglob("*") if path.is_file()} == before


def test_boxes_alone_get_a_detector_without_a_mask_head(root):
    content = coco(count=5)
    for annotation in content["annotations"]:
        annotation["segmentation"] = []
    write_coco(root, content)
    config = init(START, root)
    assert not {"mask_head", "mask_roi_extractor"} & set(config.model.roi_head)
    assert config.val_evaluator.metric == config.test_evaluator.metric == ["bbox"]
    assert "masks" not in split_of(config, "train")[0]["data_samples"].gt_instances
    assert check_config(config) == []


@pytest.mark.parametrize("start", [START, "detr_r50_coco"])
def test_200_objects_can_all_be_found_and_scored(root, start):
    content = coco([(1, "cell")], count=1)
    content["annotations"] = [
        dict(square(n % 20 * 2, n // 20 * 3, 2), id=n, image_id=1, category_id=1) for n in range(200)
    ]
    for split in ("train", "val"):
        write_coco(root, content, f"{split}.json", split)
    config = init(start, root)
    model, cap = config.model, config.val_evaluator.max_detections
    assert (
        (model.test_cfg.rcnn.max_per_img if start == START else model.transformer.num_queries) == cap >= 200
    )
    scores = perfect_scores(split_of(config, "val"), max_detections=cap)
    assert scores["coco/bbox_mAP"] == scores["coco/bbox_mAP_50"] == pytest.approx(1)


def test_testing_flags_follow_a_config_for_many_boxes():
    changes = {"model.roi_head.mask_head": None, "test_evaluator.max_detections": 250, "work_dir": "out"}
    config = load_config(START, changes)
    task_of(config).set_tta(config)
    add_confusion_matrix(config)
    assert config.model.tta_cfg.max_per_img == 250
    assert config.test_evaluator.confusion_matrix == "out/confusion.png"


def test_many_objects_in_a_large_photo_stay_polygons(root, monkeypatch):
    monkeypatch.setattr("densevit.tasks.detection.coco_data._MOST_MASK_BYTES", 48 * 32)
    cvat(root)
    config = init(START, root)
    assert type(split_of(config, "train")[0]["data_samples"].gt_instances.masks).__name__ == "PolygonMasks"
    content = coco(count=4)
    content["annotations"][0]["segmentation"] = dict(size=[32, 48], counts=[68, 8, 1460])
    write_coco(root, content, "annotations/instances_Train.json", "images/Train")
    with pytest.raises(UserError, match="RLE masks"):
        check_config(config)


@pytest.mark.parametrize(
    ("start", "weights"),
    [
        ("detr_r50_coco", "hf:facebook/detr-resnet-50"),
        ("detr_r50_dc5_coco", "hf:facebook/detr-resnet-50-dc5"),
        ("detr_swin_tiny_coco", None),
    ],
)
def test_detr_is_fine_tuned_from_the_coco_detector(root, start, weights, capsys):
    cvat(root)
    config = init(start, root)
    assert (config.load_from, config.model.num_classes) == (weights, 2)
    faster = dict(lr_mult=50) if weights else None
    assert config.optim_wrapper.paramwise_cfg.custom_keys.get("classes") == faster
    assert ("next to nothing from scratch" in capsys.readouterr().out) == (weights is None)


def test_a_stock_config_gets_our_data_sets_and_keeps_empty_images(root):
    content = coco(count=5)
    del content["annotations"][:4]
    write_coco(root, content)
    config = init("mmdet::cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py", root)
    assert [head.num_classes for head in config.model.roi_head.bbox_head] == [2, 2, 2]
    assert len(split_of(config, "train")) + len(split_of(config, "val")) == 5
    assert "objects" in split_of(config, "val")[0]["data_samples"]
    assert not config.default_hooks.checkpoint.by_epoch


def test_faults_end_init_with_a_config_to_check(root):
    cvat(root)
    save(photo((20, 20)), root / "images/Train/1.jpg")
    with pytest.raises(SystemExit, match=r"1\.jpg is 20x20(?s:.*)densevit check"):
        init(START, root)
    assert load_config(root.with_name("export_config.py")).metainfo.classes == ["cat", "dog"]


def test_folders_that_are_not_one_coco_set_get_a_message(root):
    save(photo(), root / "0.jpg")
    (root / "labels.json").write_text(json.dumps(coco(name="x{}.jpg")))
    with pytest.raises(SystemExit, match=r"None of the images of labels\.json, such as x0\.jpg"):
        init(START, root)
    (root / "more.json").write_text(json.dumps(coco())[:50])
    with pytest.raises(SystemExit, match=r"more\.json is not valid JSON"):
        init(START, root)
    write_coco(root, coco(), "labels.json", "")
    write_coco(root, coco(), "more.json", "")
    with pytest.raises(
        SystemExit, match=r"read in 2 ways(?s:.*)--labels labels\.json(?s:.*)--labels more\.json"
    ):
        init(START, root)


@pytest.mark.parametrize(("images", "steps", "batch"), [(10, 500, 4), (500, 3200, 8), (10_000, 31_300, 16)])
def test_the_schedule_grows_with_the_data(images, steps, batch):
    config = load_config("detr_r50_coco")
    adapt_schedule(config, images, Windows(), Wishes(), [])
    assert (config.train_cfg.max_iters, config.auto_scale_lr.base_batch_size) == (steps, batch)
    assert (
        config.param_scheduler[0].end
        == config.param_scheduler[1].begin
        < config.param_scheduler[1].end
        == steps
    )


def test_the_published_schedule_stays_for_data_of_its_size():
    config = load_config(START)
    adapt_schedule(config, 118_287, Windows(), Wishes(), [])
    assert config.to_dict() == load_config(START).to_dict()
