import json
import unicodedata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from labelled import (
    build,
    coco,
    named_boxes,
    orientation,
    perfect_scores,
    photo,
    save,
    split_of,
    square,
    write_coco,
)
from pycocotools import mask as rle

from densevit.configure.loading import load_config
from densevit.data.coco_file import read_coco
from densevit.data.findings import describe
from densevit.errors import UserError

LOADING = [dict(type="densevit.LoadImage"), dict(type="LoadAnnotations", with_mask=True)]


def dataset(root, classes=("cat", "dog"), **options):
    options = dict(ann_file="train.json", data_prefix=dict(img="train"), pipeline=LOADING) | options
    metainfo = classes and dict(classes=classes)
    return build("mmdet", type="densevit.CocoDataset", data_root=str(root), metainfo=metainfo, **options)


def edited(root, **changes):
    """Three images, with the first annotation changed. None removes a key."""
    content = coco()
    content["annotations"][0] = {
        k: v for k, v in (content["annotations"][0] | changes).items() if v is not None
    }
    write_coco(root, content)
    return root


def notes_of(found):
    return "\n".join(describe(found.survey().findings.notes))


def square_mask():
    mask = np.zeros((32, 48), np.uint8, order="F")
    mask[4:12, 2:10] = 1
    return mask


def test_coco_trains_on_what_mmdet_does(shared):
    root = str(shared / "data/coco")
    rules = dict(filter_empty_gt=True, min_size=32)
    ours = split_of(load_config("mpvit_maskrcnn_coco"), "train", data_root=root, filter_cfg=rules)
    stock = load_config("mmdet::_base_/datasets/coco_instance.py", dict(default_scope="mmdet"))
    theirs = split_of(stock, "train", data_root=root)
    assert len(ours) == len(theirs) == 49
    for index in range(49):
        assert ours.get_data_info(index)["instances"] == theirs.get_data_info(index)["instances"]
    samples = []
    for source in (ours, theirs):
        np.random.seed(0)
        samples.append(source[0])
    assert torch.equal(*(sample["inputs"] for sample in samples))
    np.testing.assert_array_equal(*(sample["data_samples"].gt_instances.masks.masks for sample in samples))


def test_coco_is_scored_on_the_files_own_numbers(shared):
    found = split_of(load_config("mpvit_maskrcnn_coco"), "val", data_root=str(shared / "data/coco"))
    content = json.loads((shared / "data/coco/annotations/instances_val2017.json").read_text())
    infos = [found.get_data_info(index) for index in range(len(found))]
    ids = found.metainfo["category_ids"]
    objects = [dict(o, image_id=info["img_id"]) for info in infos for o in info["objects"]]
    for entry in objects:
        entry["category_id"] = ids[entry.pop("label")]
    assert {entry["id"]: entry for entry in objects} == {
        entry["id"]: entry for entry in content["annotations"]
    }
    assert len(infos) == 50
    assert found[0]["data_samples"].objects == infos[0]["objects"]


@given(
    st.permutations(["cat", "dog", "éléphant"]),
    st.lists(st.integers(0, 99), min_size=3, max_size=3, unique=True),
)
def test_classes_go_by_name_whatever_the_order_and_ids(tmp_path_factory, names, ids):
    root = tmp_path_factory.mktemp("coco")
    write_coco(root, coco(list(zip(ids, names, strict=True)), count=1))
    found = dataset(root, ["dog", "éléphant", "cat"])
    assert named_boxes(found) == dict(zip((2, 12, 22), names, strict=True))
    assert found.metainfo["category_ids"] == [ids[names.index(name)] for name in found.classes]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["cat", "dgo"], "no category 'dgo'. Did you mean 'dog'"),
        (["Cat", "dog"], "Did you mean 'cat'"),
        (["cat", "zebra"], r"not among its categories(?s:.*)'zebra'"),
    ],
)
def test_a_class_that_the_file_lacks_is_refused(tmp_path, classes, message):
    with pytest.raises(UserError, match=message):
        dataset(edited(tmp_path), classes)


def test_own_categories_need_classes_in_the_config(tmp_path):
    write_coco(tmp_path, coco([(1, "bolt")]))
    with pytest.raises(UserError, match=r"names no classes.*'bolt'.*densevit init"):
        dataset(tmp_path, None)


def test_validation_may_lack_a_class_and_training_may_take_a_subset(tmp_path):
    assert named_boxes(dataset(edited(tmp_path), ["zebra", "dog", "cat"], test_mode=True)) == {
        2: "cat",
        12: "dog",
    }
    subset = dataset(tmp_path, ["dog"])
    assert named_boxes(subset) == {12: "dog"}
    assert "'cat'" in notes_of(subset)


@pytest.mark.parametrize("ids", [range(6), [7] * 6, [None] * 6])
def test_annotation_ids_do_not_change_the_score(tmp_path, ids):
    content = coco()
    for annotation, key in zip(content["annotations"], ids, strict=True):
        annotation["id"] = key
    write_coco(tmp_path, content)
    found = dataset(tmp_path)
    assert found.survey().amounts == {0: 3, 1: 3}
    assert perfect_scores(found)["coco/bbox_mAP"] == pytest.approx(1)


@pytest.mark.parametrize(
    "changes",
    [
        dict(area=None, iscrowd=None),
        dict(area=0, iscrowd="0", ignore=0),
        dict(bbox=None),
        dict(bbox=[0, 0, 0, 0]),
        dict(bbox=["2", "4", "8", "8"], image_id="1", category_id=1.0),
        dict(bbox=[10, 12, -8, -8]),
        dict(segmentation=None),
        dict(segmentation=[]),
        dict(segmentation=[[2, 4, 10, 12]]),
        dict(segmentation=[[2, 4], *square(2, 4)["segmentation"]]),
        dict(segmentation=square(2, 4)["segmentation"][0]),
        dict(segmentation=[[[2, 4], [10, 4], [10, 12], [2, 12]]]),
        dict(
            segmentation=dict(size=[32, 48], counts=rle.encode(square_mask())["counts"].decode()), area=None
        ),
        dict(segmentation=dict(size=[32, 48], counts=[68, *[8, 24] * 7, 8, 1236]), bbox=None),
        dict(iscrowd=1, attributes=dict(occluded=False)),
    ],
    ids=str,
)
def test_an_ordinary_annotation_equals_a_clean_one(tmp_path, changes):
    sample = dataset(edited(tmp_path, **changes))[0]
    first = sample["objects"][0]
    assert (first["bbox"], first["area"], first["iscrowd"], first["label"]) == ([2, 4, 8, 8], 64, 0, 0)
    assert sample["gt_bboxes"].tensor[0].tolist() == [2, 4, 10, 12]
    assert not sample["gt_ignore_flags"].any()
    np.testing.assert_array_equal(sample["gt_masks"].masks[0], square_mask())


@pytest.mark.parametrize(
    "changes",
    [dict(bbox=[5, 5, 0, 4], segmentation=[]), square(100, 4), dict(image_id=99)],
    ids=["empty", "outside", "no-image"],
)
def test_what_is_left_out_is_reported_and_not_scored(tmp_path, changes):
    found = dataset(edited(tmp_path, **changes))
    assert named_boxes(found) == {12: "dog"}
    assert "left out. (1)\n    id 1" in notes_of(found)
    assert perfect_scores(found)["coco/bbox_mAP"] == pytest.approx(1)


def test_crowds_stay_crowds_and_tiny_boxes_are_only_scored(tmp_path):
    crowd = dataset(edited(tmp_path, iscrowd=1, attributes=dict(occluded=False, is_crowd=True)))
    assert crowd[0]["gt_ignore_flags"].tolist() == [True, False]
    info = dataset(edited(tmp_path, bbox=[2, 4, 0.5, 8])).get_data_info(0)
    assert (len(info["instances"]), len(info["objects"])) == (1, 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(category_id=9), "id 1: category_id 9 is not among"),
        (dict(image_id=None), "it has no 'image_id'"),
        (dict(bbox=[1, 2, 3]), "id 1: its bbox has 3 numbers"),
        (dict(bbox=[1, 2, 3, float("nan")]), "id 1: a number is not finite"),
        (dict(bbox=None, segmentation=None), "neither a bbox nor a mask"),
        (dict(segmentation=[[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]), "id 1: its polygon is in 0-1 units"),
        (dict(segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside"),
        (dict(segmentation=dict(size=[48, 32], counts=[1536])), r"id 1: its mask has the size \[48, 32\]"),
        (dict(segmentation=dict(size=[32, 48], counts=[5, 5])), "do not add up"),
    ],
)
def test_a_malformed_annotation_is_named(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        dataset(edited(tmp_path, **changes))


@pytest.mark.parametrize(
    ("box", "message"),
    [([0.2, 0.3, 0.1, 0.4], r"0-1 units(?s:.*)0\.jpg"), ([25, 18, 40, 30], "x1, y1, x2, y2")],
)
def test_boxes_in_other_conventions_are_refused(tmp_path, box, message):
    content = coco()
    for annotation in content["annotations"]:
        annotation.update(bbox=box, segmentation=[])
    write_coco(tmp_path, content)
    with pytest.raises(UserError, match=message):
        dataset(tmp_path)


def test_repeated_image_ids_are_an_error(tmp_path):
    content = coco()
    content["images"][2]["id"] = 1
    write_coco(tmp_path, content)
    with pytest.raises(UserError, match=r"share an id(?s:.*)id 1: 0\.jpg and 2\.jpg"):
        dataset(tmp_path)


def test_missing_and_broken_images_stop_the_run_or_are_reported(tmp_path):
    edited(tmp_path)
    (tmp_path / "train/1.jpg").unlink()
    (tmp_path / "train/2.jpg").write_bytes(b"")
    with pytest.raises(
        UserError, match=r"skip_missing=True(?s:.*)1\.jpg \(id 2\)(?s:.*)2\.jpg is not a readable"
    ):
        dataset(tmp_path)
    found = dataset(tmp_path, skip_missing=True)
    assert len(found) == 1
    assert "1.jpg (id 2)" in notes_of(found)
    assert perfect_scores(found)["coco/bbox_mAP"] == pytest.approx(1)


def test_images_without_objects_are_kept(tmp_path):
    content = coco()
    del content["annotations"][:2]
    content["images"][0].update(width=None, height=None)  # as Label Studio writes them
    write_coco(tmp_path, content)
    found = dataset(tmp_path)
    assert len(found) == 3
    assert (found[0]["width"], len(found[0]["gt_bboxes"]), found[0]["gt_masks"].masks.shape) == (
        48,
        0,
        (0, 32, 48),
    )


def test_labels_refer_to_the_upright_image(tmp_path):
    edited(tmp_path)
    save(photo((32, 48)), tmp_path / "train/0.jpg", exif=orientation(6))
    assert dataset(tmp_path)[0]["img"].shape == (32, 48, 3)
    save(photo((48, 32)), tmp_path / "train/0.jpg", exif=orientation(6))
    with pytest.raises(
        UserError, match=r"0\.jpg is 32x48 once its EXIF rotation is applied, but its entry is 48x32"
    ):
        dataset(tmp_path, skip_missing=True)
    save(photo((24, 16)), tmp_path / "train/0.jpg")
    with pytest.raises(UserError, match=r"0\.jpg is 24x16, but its entry is 48x32"):
        dataset(tmp_path)


def test_two_names_never_share_one_image(tmp_path):
    content = coco()
    content["images"][0]["file_name"], content["images"][1]["file_name"] = "left/0.jpg", "right/0.jpg"
    write_coco(tmp_path, content)
    with pytest.raises(UserError, match=r"left/0\.jpg and right/0\.jpg"):
        dataset(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b'{"images": [', "not valid JSON"), (b"[]", "not in COCO format"), (b'{"a": "\xe9"}', "not UTF-8")],
)
def test_another_kind_of_file_is_explained(tmp_path, content, message):
    (tmp_path / "a.json").write_bytes(content)
    with pytest.raises(UserError, match=rf"a\.json is {message}"):
        read_coco(tmp_path / "a.json")


@pytest.mark.parametrize(("in_file", "in_config"), [("NFD", "NFC"), ("NFC", "NFD")])
def test_accents_name_one_class_however_they_are_stored(tmp_path, in_file, in_config):
    write_coco(tmp_path, coco([(5, unicodedata.normalize(in_file, "café"))]))
    classes = [unicodedata.normalize(in_config, "café")]
    found = dataset(tmp_path, classes)
    assert (named_boxes(found), found.metainfo["category_ids"]) == ({2: "café"}, [5])
    file = read_coco(tmp_path / "train.json")
    assert (len(file.objects(file.images[0], classes)), file.ids_of(classes)) == (1, [5])


def test_only_the_configs_classes_count_as_lacking_masks(tmp_path):
    content = coco()
    for annotation in content["annotations"][::2]:
        del annotation["segmentation"]
    write_coco(tmp_path, content)
    assert [dataset(tmp_path, [name]).survey().boxed for name in ("cat", "dog")] == [3, 0]
