import json

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric as HostCocoMetric
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from densevit.errors import UserError
from densevit.evaluation import coco as module
from densevit.evaluation.coco import CocoMetric

FIGURES = ["mAP", "mAP_50", "mAP_75", "mAP_s", "mAP_m", "mAP_l"]
FIGURES += ["AR@1", "AR@10", "AR@100", "AR_s@100", "AR_m@100", "AR_l@100"]


def evaluate(samples, classes=("cat", "dog"), metric_class=CocoMetric, threshold=None, **options):
    metric = metric_class(**options)
    if threshold is not None:
        metric.begin_review(threshold)
    metric.dataset_meta = dict(classes=classes, category_ids=[7, 3])
    metric.process(None, samples)
    return metric.evaluate(len(samples))


def noisy_predictions(truth, image_id):
    """Each object, crowds too, three times: shifted, with few distinct scores and some wrong classes."""
    image, labels = truth.imgs[image_id], {key: label for label, key in enumerate(truth.cats)}
    size = image["height"], image["width"]
    objects = truth.imgToAnns[image_id] * 3
    boxes, masks = torch.zeros(len(objects), 4), torch.zeros(len(objects), *size, dtype=torch.bool)
    for index, found in enumerate(objects):
        x, y, w, h = found["bbox"]
        dx, dy = (torch.randn(2) * torch.tensor([w, h]) / 9).tolist()
        boxes[index] = torch.tensor([x + dx, y + dy, x + dx + w, y + dy + h])
        masks[index] = torch.from_numpy(np.roll(truth.annToMask(found), (int(dy), int(dx)), (0, 1)))
    right = torch.tensor([labels[found["category_id"]] for found in objects], dtype=torch.long)
    predicted = dict(
        bboxes=boxes,
        masks=masks,
        labels=right * (torch.rand(len(objects)) > 0.2),
        scores=torch.randint(1, 10, (len(objects),)) / 10,
        mask_scores=torch.rand(len(objects)),
    )
    return dict(img_id=image_id, ori_shape=size, pred_instances=predicted)


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_real_boxes_and_masks_score_as_in_pycocotools_and_mmdet(shared, tmp_path):
    path = str(shared / "data/coco/annotations/instances_val2017.json")
    truth = COCO(path)
    assert any(found["iscrowd"] for found in truth.anns.values())
    samples = [noisy_predictions(truth, image_id) for image_id in sorted(truth.imgs, reverse=True)]
    classes = [category["name"] for category in truth.cats.values()]
    options = dict(ann_file=path, metric=["bbox", "segm"], classwise=True)
    ours = evaluate(samples, classes, outfile_prefix=str(tmp_path / "found"), **options)

    for kind in ("bbox", "segm"):
        reference = COCOeval(truth, truth.loadRes(str(tmp_path / f"found.{kind}.json")), kind)
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert reference.stats.min() > 0.05
        assert [ours[f"coco/{kind}_{name}"] for name in FIGURES] == pytest.approx(reference.stats, abs=1e-9)

    host = evaluate(samples, classes, HostCocoMetric, **options)
    host = {key: value for key, value in host.items() if not np.isnan(value)}  # classes without objects
    assert {key: round(ours[key], 3) for key in host} == pytest.approx(host)


def perfect(count, image_id=1, found=slice(None)):
    """An image with a row of cats, all with annotation id 0, of which those at `found` are detected."""
    objects, masks = [], torch.zeros(count, 4, 4 * count, dtype=torch.bool)
    for index in range(count):
        x = 4 * index
        outline = [[x, 0, x + 3, 0, x + 3, 3, x, 3]]
        objects.append(dict(id=0, label=0, bbox=[x, 0, 3, 3], area=9, iscrowd=0, segmentation=outline))
        masks[index, :3, x : x + 3] = True
    boxes = torch.tensor([[4.0 * index, 0, 4 * index + 3, 3] for index in range(count)])
    predicted = dict(bboxes=boxes, masks=masks, scores=torch.ones(count), labels=torch.zeros(count).long())
    predicted = {key: value[found] for key, value in predicted.items()}
    return dict(img_id=image_id, ori_shape=masks.shape[1:], objects=objects, pred_instances=predicted)


def test_one_cap_holds_for_every_figure():
    capped = evaluate([perfect(200)], metric=["bbox", "segm"])
    assert capped["coco/bbox_mAP"] == capped["coco/bbox_mAP_50"] == pytest.approx(51 / 101)
    whole = evaluate([perfect(200)], metric=["bbox", "segm"], max_detections=200)
    assert whole["coco/bbox_mAP"] == whole["coco/segm_mAP"] == whole["coco/segm_AR@200"] == pytest.approx(1)
    assert evaluate([perfect(6)], max_detections=3)["coco/bbox_AR@3"] == 0.5


def test_no_detections_score_zero_and_no_objects_minus_one():
    figures = evaluate([perfect(3, found=slice(0))], metric=["bbox", "segm"])
    assert figures["coco/bbox_mAP"] == figures["coco/segm_mAP"] == 0
    assert evaluate([dict(perfect(3), objects=[])], metric="segm")["coco/segm_mAP"] == -1


def test_each_image_counts_once():
    hit, missed = perfect(2, "a"), perfect(2, "b", slice(0))
    assert evaluate([hit, missed, hit])["coco/bbox_AR@100"] == 0.5
    assert evaluate([hit, missed, dict(hit, img_path="other/a.jpg")])["coco/bbox_AR@100"] == pytest.approx(
        2 / 3
    )


def test_half_precision_and_non_finite_detections():
    sample = perfect(4)
    sample["pred_instances"]["scores"] = torch.tensor([1, torch.nan, 1, 1], dtype=torch.bfloat16)
    figures = evaluate([sample], metric=["bbox", "segm"])
    assert figures["coco/bbox_AR@100"] == figures["coco/segm_AR@100"] == 0.75


def test_each_class_with_objects_is_logged(monkeypatch):
    lines = []
    monkeypatch.setattr(module, "say", lambda text: lines.extend(text.splitlines()))
    evaluate([perfect(2)])
    assert [line.split()[1:4:2] for line in lines[3:]] == [["cat", "1.000"], ["all", "1.000"]]


def test_format_only_writes_the_files_category_ids(tmp_path):
    sample = perfect(1)
    del sample["objects"]
    assert evaluate([sample], format_only=True, outfile_prefix=str(tmp_path / "new/found")) == {}
    written = json.loads((tmp_path / "new/found.bbox.json").read_text())
    assert written == [dict(image_id=1, category_id=7, bbox=[0, 0, 3, 3], score=1)]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda sample: sample.pop("objects"), "no ground truth"),
        (lambda sample: sample["pred_instances"].pop("masks"), "predicts no masks"),
        (lambda sample: sample["pred_instances"]["labels"].fill_(2), "num_classes"),
        (lambda sample: sample.update(ori_shape=(9, 9)), "for an image of size"),
    ],
)
def test_mistakes_name_their_remedy(spoil, message):
    sample = perfect(2)
    spoil(sample)
    with pytest.raises(UserError, match=message):
        evaluate([sample], metric="segm")


def test_the_confusion_matrix_counts_each_object_and_detection_once(tmp_path):
    # In turn: right, taken for a dog, scored too low, a crowd, and the first one again.
    sample = perfect(4, found=[0, 1, 2, 3, 0])
    sample["objects"][3]["iscrowd"] = 1
    sample["pred_instances"].update(
        labels=torch.tensor([0, 1, 0, 0, 1]), scores=torch.tensor([0.9, 0.8, 0.2, 0.9, 0.5])
    )
    empty, missed = dict(perfect(2, 2), objects=[]), perfect(3, 3, slice(0))
    evaluate([sample, empty, missed], threshold=0.3, confusion_matrix=str(tmp_path / "confusion.png"))
    assert (tmp_path / "confusion.csv").read_text().split()[-3:] == ["cat,1,1,4", "dog,0,0,0", "(none),2,1,0"]


def test_the_threshold_has_the_best_f1_by_pycocotools_matches(shared):
    path = str(shared / "data/coco/annotations/instances_val2017.json")
    truth = COCO(path)
    samples = [noisy_predictions(truth, image_id) for image_id in list(truth.imgs)[:15]]
    ids, entries = list(truth.cats), []
    for sample in samples:
        found = sample["pred_instances"]
        boxes = torch.cat([found["bboxes"][:, :2], found["bboxes"][:, 2:] - found["bboxes"][:, :2]], 1)
        entries += [
            dict(image_id=sample["img_id"], category_id=ids[label], bbox=box, score=score)
            for label, box, score in zip(
                found["labels"], boxes.tolist(), found["scores"].tolist(), strict=True
            )
        ]
    reference = COCOeval(truth, truth.loadRes(entries), "bbox")
    reference.params.imgIds, reference.params.areaRng = list(truth.imgs)[:15], [[0, 1e10]]
    reference.evaluate()
    parts = [part for part in reference.evalImgs if part]
    scores = np.concatenate([np.array(part["dtScores"])[~part["dtIgnore"][0]] for part in parts])
    right = np.concatenate([part["dtMatches"][0, ~part["dtIgnore"][0]] > 0 for part in parts])
    objects = sum((part["gtIgnore"] == 0).sum() for part in parts)

    def f1(threshold):
        return 2 * right[scores >= threshold].sum() / ((scores >= threshold).sum() + objects)

    metric = CocoMetric(path)
    metric.dataset_meta = dict(classes=[category["name"] for category in truth.cats.values()])
    metric.process(None, samples)
    chosen = metric.evaluate(len(samples))["coco/score_threshold"]
    assert f1(chosen) == max(map(f1, scores)) > f1(0)
    metric.begin_review(0.45)
    metric.process(None, samples)
    assert metric.evaluate(len(samples))["coco/score_threshold"] == chosen
    expected = [right[scores >= 0.45].sum(), objects, (scores >= 0.45).sum()]
    assert metric.review.confusion.totals().sum(1).tolist() == expected


def test_the_threshold_lies_midway_between_right_and_wrong_and_needs_a_hit():
    sample = perfect(2, found=[0, 1, 0])
    sample["pred_instances"]["scores"] = torch.tensor([0.9, 0.8, 0.4])
    assert evaluate([sample])["coco/score_threshold"] == pytest.approx(0.6, abs=0.002)
    assert "coco/score_threshold" not in evaluate([dict(sample, objects=[])])
