"""Weights whose labels stand for the data's classes in another order."""

import json

import numpy as np
import pytest
import torch
from labelled import save
from safetensors.torch import save_file
from tiny_runs import detr_config, segmentation_config
from untrained import save_untrained

import densevit
from densevit.configure.loading import load_config
from densevit.errors import UserError
from densevit.evaluation.confusion import Confusion


@pytest.mark.parametrize("place", ["mmdet 2", "id2label", "label_names"])
def test_names_are_read_wherever_a_file_has_them(tmp_path, place):
    config = detr_config(tmp_path)
    state = torch.load(save_untrained(load_config(config), file := tmp_path / "w.pth"))["state_dict"]
    if place == "mmdet 2":
        torch.save(dict(state_dict=state, meta=dict(CLASSES=("dog", "cat"))), file)
    else:
        (file := tmp_path / "saved").mkdir()
        save_file({key: value.contiguous() for key, value in state.items()}, file / "model.safetensors")
        names = {"0": "dog", "1": "cat"} if place == "id2label" else ["dog", "cat"]
        (file / "config.json").write_text(json.dumps({place: names}))
    assert densevit.Predictor(config, file, "cpu")(np.zeros((40, 40, 3), np.uint8)).classes == ("dog", "cat")
    with pytest.raises(UserError, match="label 0 is 'dog' in the weights and 'cat' in the data"):
        densevit.test(config, file, device="cpu")


def permutation(matrix, has_none=False):
    true, predicted = (matrix := np.array(matrix)).nonzero()
    names = "abcdefgh"[: len(matrix) - has_none]
    return Confusion.of(true, predicted, matrix[true, predicted], names, "", has_none).permutation()


def test_another_order_shows_in_the_counts():
    assert permutation([[9000, 5, 5], [10, 2, 60], [20, 70, 1]]) == [("b", "c"), ("c", "b")]
    assert permutation([[0, 8, 90], [7, 1, 90], [50, 50, 0]], has_none=True) == [("a", "b"), ("b", "a")]
    assert permutation([[0, 0, 9, 1], [0, 0, 0, 9], [0] * 4, [0] * 4]) == [("a", "c"), ("b", "d")]


@pytest.mark.parametrize(
    "matrix",
    [
        [[0, 900], [0, 100]],  # always one class
        [[40, 60], [60, 40]],  # little better than chance, either way
        [[0, 2], [2, 0]],  # too few
        [[0, 0], [0, 0]],
        [[900, 0, 0, 0, 0], [0, 0, 9, 0, 0], [0] * 5, [0, 0, 0, 0, 9], [0] * 5],  # two classes never learnt
    ],
)
def test_a_poor_model_is_not_taken_for_one_in_another_order(matrix):
    assert permutation(matrix) == []


def test_bare_tensors_in_another_order_get_no_score(tmp_path):
    """The truth is the model's own prediction, whose classes then move up by one."""
    config = load_config(segmentation_config(tmp_path))
    torch.save(state := torch.load(save_untrained(config, file := tmp_path / "w.pth"))["state_dict"], file)
    predictor = densevit.Predictor(config, file, "cpu")
    images = sorted((tmp_path / "data" / "images" / "validation").iterdir())
    logits = np.log([each.probabilities for each in predictor(images, probabilities=True)])
    state["decode_head.conv_seg.bias"] -= torch.from_numpy(logits.mean((0, 2, 3)))  # so that all occur
    torch.save(state, file)
    for image, result in zip(images, densevit.Predictor(config, file, "cpu")(images), strict=True):
        save(result.labels + 1, tmp_path / "data" / "annotations" / "validation" / f"{image.stem}.png")
    assert densevit.test(config, file, device="cpu", work_dir="right")["aAcc"] > 99
    for name in ("weight", "bias"):
        state[f"decode_head.conv_seg.{name}"] = state[f"decode_head.conv_seg.{name}"].roll(1, 0)
    torch.save(state, file)
    with pytest.raises(UserError, match="in another order: it takes"):
        densevit.test(config, file, device="cpu", work_dir="wrong")
    assert not (tmp_path / "wrong" / "metrics.json").exists()
