import csv

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmseg.evaluation import IoUMetric as HostIoUMetric
from PIL import Image

import densevit
from densevit.errors import UserError


def evaluate(metric, classes, pairs):
    metric.dataset_meta = dict(classes=classes)
    for true, predicted in pairs:
        maps = dict(gt_sem_seg=dict(data=true[None]), pred_sem_seg=dict(data=predicted[None]))
        metric.process(None, [dict(maps, seg_map_path="a.png")])
    return metric.evaluate(len(pairs))


@given(st.integers(2, 12), st.integers(1, 20), st.integers(2, 20), st.integers(0, 1000))
def test_scores_equal_mmsegs(count, height, width, seed):
    generator = torch.Generator().manual_seed(seed)
    pairs = [torch.randint(count, (2, height, width), generator=generator) for _ in range(3)]
    pairs[0][0, 0], pairs[1][0] = 255, 255
    classes, kinds = [str(label) for label in range(count + 1)], ["mIoU", "mDice", "mFscore"]
    ours = evaluate(densevit.IoUMetric(iou_metrics=kinds), classes, pairs)
    theirs = evaluate(HostIoUMetric(iou_metrics=kinds), classes, pairs)
    # mmseg rounds from float32, so a tie may fall the other way.
    assert ours == pytest.approx(theirs, abs=0.0101, nan_ok=True)


def test_the_table_by_class_keeps_names_as_text(monkeypatch):
    said = []
    monkeypatch.setattr("densevit.evaluation.iou.say", said.append)
    evaluate(densevit.IoUMetric(), ["a|b", "c\nd"], [torch.tensor([[[0, 0, 1]], [[0, 1, 1]]])])
    rows = [" ".join(line.split()) for line in said[0].splitlines()[2:]]
    assert rows == [r"| a\|b | 50.00 | 50.00 |", r"| c\nd | 50.00 | 100.00 |"]


def test_labels_above_255_keep_their_class():
    true = torch.tensor([[0, 255, 256, 299, 65535]])
    predicted = torch.tensor([[0, 255, 0, 299, 7]], dtype=torch.int16)
    scores = evaluate(densevit.IoUMetric(ignore_index=65535), [*map(str, range(300))], [(true, predicted)])
    assert scores == dict(aAcc=75, mIoU=62.5, mAcc=75)


@pytest.mark.parametrize(
    ("true", "message"),
    [([[0, 7]], r"a\.png: the label 7 is outside the 2"), ([[0, 1, 1]], r"a\.png: the mask is")],
)
def test_a_mask_that_does_not_fit_is_named(true, message):
    with pytest.raises(UserError, match=message):
        evaluate(densevit.IoUMetric(), ["a", "b"], [(torch.tensor(true), torch.tensor([[0, 1]]))])


@pytest.mark.filterwarnings("error")
def test_confusion_counts_are_exact_and_names_stay_text(tmp_path):
    classes = ["$\\bad{$", '=1+"é,道"']
    metric = densevit.IoUMetric(confusion_matrix=str(tmp_path / "confusion.png"))
    metric.dataset_meta = dict(classes=classes)
    cells = metric.intersect_and_union(torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 0, 0, 1]), 2, 255)
    metric.compute_metrics([cells, (np.array([0]), np.array([0]), np.array([2**40]))])
    with (tmp_path / "confusion.csv").open(encoding="utf-8") as file:
        assert list(csv.reader(file))[1:] == [[classes[0], str(2**40 + 3), "1"], [f"'{classes[1]}", "0", "1"]]
    with Image.open(tmp_path / "confusion.png") as picture:
        assert picture.width > 300
