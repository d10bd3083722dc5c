from contextlib import nullcontext

import pytest
from labelled import bands, build, coco, init, named_boxes, write_coco, write_pairs
from PIL import Image

from densevit.adapt.checks import check_config
from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root
from densevit.errors import UserError


@pytest.fixture
def segmentor(tmp_path):
    for split in ("train", "val"):
        write_pairs(tmp_path / "data", bands([0, 1, 255]), f"images/{split}", f"masks/{split}")
    return init("mpvit_upernet_ade20k", tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "layout", "command"),
    [
        ("mpvit_upernet_ade20k", "ADEChallengeData2016/images/", "densevit download ade20k"),
        ("mpvit_maskrcnn_coco", "coco/annotations/instances_", "densevit download coco"),
    ],
)
def test_missing_data_gives_the_layout_and_the_download_command(tmp_path, monkeypatch, name, layout, command):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=f"does not exist(?s:.*){layout}(?s:.*){command}"):
        check_config(load_config(name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.auxiliary_head.num_classes": 150}, "FCNHead has num_classes=150, but .* 2 classes"),
        ({"model.decode_head.ignore_index": 0}, "UPerHead has ignore_index=0"),
        ({"val_dataloader.dataset.metainfo.classes": ["class 1", "class 0"]}, "differ in their classes"),
        ({"val_dataloader.dataset.pipeline": [dict(type="LoadAnnotations")]}, "densevit.LoadMask"),
        ({"val_dataloader.dataset.img_sufix": ".jpg"}, "Could not build.*img_sufix"),
    ],
)
def test_a_config_that_disagrees_with_itself_is_refused(segmentor, change, message):
    assert check_config(segmentor) == []
    segmentor.merge_from_dict(change)
    with pytest.raises(UserError, match=message):
        check_config(segmentor)


def test_255_cannot_be_ignored_in_one_split_and_a_class_in_the_other(segmentor, tmp_path):
    write_pairs(tmp_path / "data", bands([0, 255]), "images/val", "masks/val")
    for split in ("train", "val"):
        segmentor[f"{split}_dataloader"].dataset.update(class_values=None, ignored_values=[])
    with pytest.raises(UserError, match=r"read mask values differently(?s:.*)255"):
        check_config(segmentor)


def test_class_values_on_one_split_alone_cannot_swap_classes(segmentor):
    segmentor.train_dataloader.dataset.class_values = [1, 0]
    segmentor.val_dataloader.dataset.class_values = None
    with pytest.raises(UserError, match="read mask values differently"):
        check_config(segmentor)


def test_palettes_must_agree_between_splits(segmentor, tmp_path):
    for split, palette in dict(train=[9, 0, 0, 0, 9, 0], val=[0, 9, 0, 9, 0, 0]).items():
        mask = Image.fromarray(bands([0, 1]))
        mask.putpalette(palette)
        write_pairs(tmp_path / "data", mask, f"images/{split}", f"masks/{split}")
    with pytest.raises(UserError, match=r"differ in their palettes(?s:.*)val/0\.png and .*train/0\.png"):
        check_config(segmentor)


def test_exports_with_other_category_ids_can_be_joined(tmp_path):
    write_coco(tmp_path / "data", coco())
    config = init("detr_r50_coco", tmp_path / "data")
    write_coco(tmp_path / "more", coco([(2, "cat"), (1, "dog")]))
    first = config.train_dataloader.dataset
    joined = dict(type="ConcatDataset", datasets=[first, dict(first, data_root=str(tmp_path / "more"))])
    config.train_dataloader.dataset = joined
    with pytest.raises(UserError, match=r"ignore_keys=\['category_ids'\]"):
        check_config(config)
    config.train_dataloader.dataset.ignore_keys = ["category_ids"]
    assert check_config(config) == []
    parts = build("mmdet", **config.train_dataloader.dataset).datasets
    assert [named_boxes(part) for part in parts] == [{2: "cat", 12: "dog"}] * 2


def test_images_in_two_splits_are_noted(segmentor):
    folders = dict(img_path="images/train", seg_map_path="masks/train")
    segmentor.val_dataloader.dataset.update(source=None, data_prefix=folders)
    assert "both train and val" in check_config(segmentor)[0]


def test_two_labels_under_ade20ks_own_config_are_refused(tmp_path):
    for split in ("training", "validation"):
        write_pairs(tmp_path, bands([0, 1]), f"images/{split}", f"annotations/{split}")
    config = load_config("mpvit_upernet_ade20k")
    set_data_root(config, tmp_path)
    with pytest.raises(UserError, match=r"values 0, 1, which leaves one class.*densevit init"):
        check_config(config)


def write_as_coco(root, content):
    for split in ("train2017", "val2017"):
        write_coco(root, content, f"annotations/instances_{split}.json", split)


def test_a_mask_head_needs_masks(tmp_path):
    content = coco()
    for annotation in content["annotations"]:
        del annotation["segmentation"]
    write_as_coco(tmp_path, content)
    config = load_config("mpvit_maskrcnn_coco")
    set_data_root(config, tmp_path)
    with pytest.raises(UserError, match="6 of 6 objects have no mask"):
        check_config(config)


@pytest.mark.parametrize("classes", [("dog", "cat"), ("cat", "dgo", "dog")])
def test_mmdets_data_set_is_refused_where_it_would_mix_up_labels(tmp_path, classes):
    write_as_coco(tmp_path, coco())
    config = load_config("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py")
    set_data_root(config, tmp_path)
    config.train_dataloader.dataset.metainfo = dict(classes=("cat", "dog"))
    assert check_config(config, ["train"]) == []
    config.train_dataloader.dataset.metainfo = dict(classes=classes)
    with pytest.raises(UserError, match="would mix them up"):
        check_config(config, ["train"])


def test_a_users_own_data_set_class_is_left_alone(segmentor):
    class Plain:
        def __init__(self, size):
            self.size = size

    segmentor.train_dataloader.dataset = dict(type=Plain, size=3)
    assert check_config(segmentor) == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 255], None),
        ([0, 255], "at most one class"),
        ([0, 1, 7], "the labels 7, outside the 2 classes"),
        ([(0, 0, 0), (1, 1, 9)], "is in colours"),
    ],
)
def test_the_masks_of_mmsegs_data_sets_are_checked(tmp_path, values, message):
    write_pairs(tmp_path, bands(values), "images/training", "annotations/training")
    config = load_config("mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py", dict(num_classes=2))
    set_data_root(config, tmp_path)
    dataset = config.train_dataloader.dataset
    dataset.update(type="BaseSegDataset", metainfo=dict(classes=["a", "b"]))
    dataset.pipeline[1] = dict(type="LoadAnnotations")
    with pytest.raises(UserError, match=message) if message else nullcontext():
        assert check_config(config, ["train"]) == []
