"""Objects without a mask, among objects that have one, from the file to the loss and the score."""

import numpy as np
import pytest
import torch
from labelled import build, coco, square, write_coco
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny_detectors import batch, losses_and_gradients, tiny_config
from tiny_light import tiny_light
from tiny_rfdetr import MODEL
from tiny_runs import first_batches

from densevit import CocoMetric
from densevit.adapt.checks import check_config
from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root
from densevit.errors import UserError
from densevit.models.build import build_model

NAMES = ("cat", "dog", "hen")
LOADING = [dict(type="densevit.LoadImage"), dict(type="LoadAnnotations", with_mask=True)]


def write(root, file="train.json", folder="train"):
    """The first image's dog has no mask."""
    content = coco([*enumerate(NAMES, 1)])
    del content["annotations"][1]["segmentation"]
    write_coco(root, content, file, folder)


def first_truth(root, steps):
    write(root)
    files = dict(data_root=str(root), ann_file="train.json", data_prefix=dict(img="train"))
    pipeline = [*steps, dict(type="PackDetInputs")]
    found = build(
        "mmdet", type="densevit.CocoDataset", metainfo=dict(classes=NAMES), pipeline=pipeline, **files
    )
    return found[0]["data_samples"].gt_instances


@pytest.mark.parametrize("bitmaps", [True, False])
def test_the_mark_survives_steps_that_drop_objects(tmp_path, bitmaps):
    crop = dict(type="densevit.RandomWindow", crop_size=(32, 24))
    seen = set()
    for seed in range(8):
        np.random.seed(seed)
        truth = first_truth(tmp_path, [LOADING[0], dict(LOADING[1], poly2mask=bitmaps), crop])
        labels = truth.labels.tolist()
        assert [*truth.get("has_mask", [True] * len(labels))] == [label != 1 for label in labels]
        seen.add(tuple(labels))
    assert {(0, 1, 2), (1, 2)} & seen and len(seen) > 1


def test_a_box_is_turned_as_an_ellipse(tmp_path):
    np.random.seed(1)
    truth = first_truth(
        tmp_path, [*LOADING, dict(type="densevit.RandomWindow", crop_size=(99, 99), rotate=True)]
    )
    assert truth.bboxes.widths[1] == pytest.approx(8, abs=1e-4) and truth.bboxes.widths[0] > 8


def models(kind):
    if kind == "light":
        return tiny_light("detection")[1]
    if kind == "rfdetr":
        return build_model(
            load_config(
                "rfdetr_small_coco",
                dict(
                    model=dict(
                        MODEL,
                        mask_head=True,
                        _delete_=True,
                        data_preprocessor=dict(type="DetDataPreprocessor", mean=[0] * 3, std=[99] * 3),
                    )
                ),
            )
        )
    unusual = {"model.train_cfg.rcnn.pos_weight": 2} if kind == "mmdet's path" else None
    model = build_model(tiny_config(options=unusual))
    assert model.roi_head.supports_batched_loss() == (not unusual)
    return model


@pytest.mark.parametrize("kind", ["mask_rcnn", "mmdet's path", "light", "rfdetr"])
def test_a_box_is_learnt_and_its_outline_is_not(kind):
    model = models(kind)

    def step(has_mask, inverted=None):
        data = batch([2, 2], sizes=((64, 64),))
        for sample in data["data_samples"]:
            sample.gt_instances.labels %= 2
        truth = data["data_samples"][1].gt_instances
        truth.has_mask = np.array(has_mask)
        if inverted is not None:
            truth.masks.masks[inverted] ^= 1
        torch.manual_seed(0)
        losses, gradients = losses_and_gradients(model, data)
        return losses, {name: value.clone() for name, value in gradients.items() if value is not None}

    boxed, whole = step([False, True]), step([True, True])
    torch.testing.assert_close(step([False, True], inverted=0), boxed, rtol=0, atol=0)
    assert step([False, True], inverted=1)[0]["loss_mask"] != boxed[0]["loss_mask"]
    assert step([True, True], inverted=0)[0]["loss_mask"] != whole[0]["loss_mask"]
    if kind != "rfdetr":  # whose matching reads masks
        assert boxed[0]["loss_cls"] == whole[0]["loss_cls"]


@pytest.mark.parametrize(
    ("name", "ignored"),
    [
        ("mpvit_maskrcnn_coco", False),
        ("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", True),
        ("mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py", False),
    ],
)
def test_only_the_hosts_mask_heads_ignore_a_box(tmp_path, name, ignored):
    write(tmp_path, "annotations/instances_train2017.json", "train2017")
    config = tiny_config(name, dict(metainfo=dict(classes=NAMES)))
    set_data_root(config, tmp_path)
    loader = config.train_dataloader
    loader.update(num_workers=0, persistent_workers=False, batch_size=3)
    loader.dataset.update(type="densevit.CocoDataset", pipeline=[*LOADING, dict(type="PackDetInputs")])
    loader.dataset.pop("backend_args", None)
    check_config(config, ["train"])
    (data,) = first_batches(config, 1)
    assert sum(len(sample.gt_instances) for sample in data["data_samples"]) == 9 - ignored
    assert (config.model.train_cfg.rcnn.assigner.get("ignore_iof_thr", -1) > 0) == ignored
    assert losses_and_gradients(build_model(config), data)[0]["loss"].isfinite()


@pytest.mark.parametrize("boxed_images", [1, 2])
def test_a_model_that_cannot_ignore_a_box_does_not_see_its_image(tmp_path, boxed_images):
    content = coco([*enumerate(NAMES, 1)])
    for image in range(boxed_images):
        del content["annotations"][3 * image]["segmentation"]
    write_coco(tmp_path, content, "annotations/instances_train2017.json", "train2017")
    options = {"metainfo": dict(classes=NAMES), "model.mask_head.num_classes": 3}
    config = load_config("mmdet::solo/solo_r50_fpn_1x_coco.py", options)
    set_data_root(config, tmp_path)
    dataset = config.train_dataloader.dataset
    dataset.update(type="densevit.CocoDataset", metainfo=config.metainfo, pipeline=LOADING)
    dataset.pop("backend_args")
    if boxed_images == 2:
        with pytest.raises(UserError, match="Most training images have objects without a mask"):
            check_config(config, ["train"])
    else:
        check_config(config, ["train"])
        assert [sample["img_id"] for sample in build("mmdet", **dataset)] == [2, 3]


def test_a_segmentor_ignores_the_pixels_of_a_box(tmp_path):
    content = coco([*enumerate(NAMES, 1)])
    content["annotations"].append(dict(id=99, image_id=1, category_id=1, bbox=[6, 8, 5, 20]))
    write_coco(tmp_path, content)
    source = dict(format="coco", images="train/{id}.jpg", labels="train.json")
    classes = dict(classes=("background", *NAMES))
    found = build(
        "mmseg", type="densevit.SegDataset", data_root=str(tmp_path), source=source, metainfo=classes
    )
    expected = np.zeros((32, 48))
    expected[8:28, 6:11] = 255
    for label in (1, 2, 3):
        expected[4:12, 10 * label - 8 : 10 * label] = label
    np.testing.assert_array_equal(found.get_data_info(0)["drawing"].draw(), expected)


def scores(objects, boxes, masks, confidences):
    metric = CocoMetric(metric=["bbox", "segm"])
    metric.dataset_meta = dict(classes=["cat"])
    predicted = dict(bboxes=boxes, masks=masks, scores=confidences, labels=np.zeros(len(boxes), int))
    predicted = {key: torch.as_tensor(np.array(value)) for key, value in predicted.items()}
    metric.process(
        None, [dict(img_id=1, ori_shape=masks[0].shape, objects=objects, pred_instances=predicted)]
    )
    return metric.evaluate(1)


def filled(x, y, width, height):
    mask = np.zeros((40, 400), bool)
    mask[y : y + height, x : x + width] = True
    return mask


def test_a_box_counts_for_box_ap_alone_and_swallows_no_neighbour():
    plain = dict(label=0, iscrowd=0, area=64)
    objects = [dict(plain, **square(4, 4)), dict(plain, bbox=[2, 2, 12, 12], segmentation=[])]
    boxes, masks = [[2, 2, 14, 14], [4, 4, 12, 12]], [filled(2, 2, 2, 12), filled(4, 4, 8, 8)]
    both = scores(objects, boxes, masks, [0.9, 0.8])
    assert (both["coco/bbox_mAP"], both["coco/segm_mAP"]) == pytest.approx((1, 1))
    missed = scores(objects, boxes[1:], masks[1:], [0.8])
    assert (missed["coco/bbox_AR@100"], missed["coco/segm_mAP"]) == (0.5, pytest.approx(1))
    # A wrong mask for the neighbour, inside the box, is still a mistake.
    wrong = scores(objects, [boxes[1]] * 2, [filled(4, 4, 2, 2), masks[1]], [0.9, 0.8])
    assert wrong["coco/segm_mAP"] == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(3))
def test_mask_ap_is_that_of_pycocotools_with_ignore_flags(seed):
    random = np.random.default_rng(seed)
    objects = [dict(square(20 * n + 2, 9, 14), label=0, iscrowd=0, area=196) for n in range(19)]
    for found in objects[::4]:
        found["segmentation"] = []
    places = [(20 * n + 2 + random.integers(-1, 2), 9) for n in random.permutation(19)[:16]] + [(9, 25)]
    boxes, confidences = [[x, y, x + 14, y + 14] for x, y in places], random.random(len(places))
    masks = [filled(x, y, 14, random.integers(4, 15)) for x, y in places]

    class Ignoring(COCOeval):
        """An ignored object overlaps the detection that lies on its box."""

        def _prepare(self):
            super()._prepare()
            for found in self._gts[1, 1]:
                found["ignore"] = found["is_boxed"]

        def computeIoU(self, image, category):
            overlaps = super().computeIoU(image, category)
            ranked = [[*places[row], 14, 14] for row in np.argsort(-confidences)]
            by_box = rle.iou(ranked, [found["bbox"] for found in objects], [0] * len(objects)) >= 0.5
            return np.where([not found["segmentation"] for found in objects], by_box, overlaps)

    truth = COCO()
    entries = [
        dict(
            found,
            **square(*found["bbox"][:3]),
            id=n,
            image_id=1,
            category_id=1,
            is_boxed=not found["segmentation"],
        )
        for n, found in enumerate(objects, 1)
    ]
    images = [dict(id=1, height=40, width=400)]
    truth.dataset = dict(info={}, images=images, categories=[dict(id=1)], annotations=entries)
    truth.createIndex()
    detections = [
        dict(image_id=1, category_id=1, score=score, segmentation=rle.encode(np.asfortranarray(mask)))
        for mask, score in zip(masks, confidences, strict=True)
    ]
    reference = Ignoring(truth, truth.loadRes(detections), "segm")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    ours = scores(objects, boxes, masks, confidences)
    figures = [value for name, value in ours.items() if "segm" in name]
    assert figures == pytest.approx(reference.stats, abs=1e-9) and 0.02 < figures[0] < 0.9
