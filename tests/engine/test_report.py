"""`test --split`, its report, and the score threshold from training to prediction."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_backbones import TINY
from tiny_runs import history, score, train
from untrained import save_untrained

import densevit
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.configure.splits import choose_split
from densevit.errors import UserError

MARKUP = ['<img src=x onerror="1">', "{{ 7*7 }} & </table> 猫"]


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.texts, self.tags, self.pictures = [], set(), []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "img":
            kind, data = dict(attributes)["src"].split(",")
            assert kind == "data:image/jpeg;base64"
            self.pictures.append(Image.open(io.BytesIO(base64.b64decode(data))))

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])


def test_each_split_is_scored_and_named(upernet, finished, tmp_path, capsys):
    for flags, split, count in (([], "val", 3), (["--split", "train"], "train", 6)):
        scores = score(upernet, tmp_path, finished / "best.pth", *flags)
        page, line = Page(tmp_path), f"the {split} split: {count} images"
        assert line in capsys.readouterr().out and line in page.text
        assert len(page.pictures) == 3 * count and f"{scores['mIoU']:.1f}" in page.texts
        wrong = [float(text.partition("%")[0]) for text in page.texts if "labelled pixels" in text]
        assert wrong == sorted(wrong, reverse=True)
        assert np.mean(wrong) == pytest.approx(100 - scores["aAcc"], abs=1)
    assert densevit.test(finished / "best.pth", work_dir=tmp_path, split="train") == scores
    with pytest.raises(UserError, match=r"no test split\. Give --split train or --split val"):
        densevit.test(finished / "best.pth", work_dir=tmp_path, split="test")


def test_a_hosts_evaluator_follows_the_split():
    config = load_config("mmdet::mask_rcnn/mask-rcnn_r50_fpn_ms-poly-3x_coco.py")
    choose_split(config, "train")
    assert config.test_evaluator.ann_file == "data/coco/annotations/instances_train2017.json"
    assert config.test_dataloader.dataset.pipeline == config.val_dataloader.dataset.pipeline


def test_a_hosts_metric_gives_a_page_of_totals(upernet, finished, tmp_path):
    scores = score(upernet, tmp_path, finished / "best.pth", test_evaluator__type="IoUMetric")
    assert f"{scores['mIoU']:.1f}" in Page(tmp_path).texts and "only totals" in Page(tmp_path).text


def test_the_threshold_goes_from_validation_to_the_report_and_predictions(mask_rcnn, tmp_path):
    options = dict(train_cfg__max_epochs=1, model__test_cfg__rcnn__max_per_img=30)
    last = train(mask_rcnn, tmp_path, **options)
    chosen, best = history(tmp_path)["val"][-1]["coco/score_threshold"], tmp_path / "best.pth"
    image = mask_rcnn.parent / "data" / "val2017" / "0.png"
    found = densevit.Predictor(best, device="cpu")(image)
    assert found.threshold == chosen != 0.3 and len(found.above()) == (found.scores >= chosen).sum()

    densevit.test(best, split="train", work_dir=tmp_path)
    page = Page(tmp_path)
    assert page.texts[page.texts.index("score threshold") - 1] == str(chosen)
    assert "Training chose" in page.text and "polyline" in page.tags and len(page.pictures) == 2 * 10

    def overlay(*flags):
        main([str(word) for word in ("predict", best, image, "--out", tmp_path / "out", *flags)])
        assert len(json.loads((tmp_path / "out" / "results.json").read_text())) == len(found)
        return (tmp_path / "out" / "overlays" / "0.jpg").read_bytes()

    assert overlay() == overlay("--min-score", chosen) != overlay("--min-score", 1)
    torch.save(last, tmp_path / "without.pth")
    assert densevit.Predictor(tmp_path / "without.pth", device="cpu").threshold == 0.3


def test_a_classifiers_report_keeps_names_as_text(tmp_path):
    for name in MARKUP:
        (folder := tmp_path / "val" / name.replace("/", "")).mkdir(parents=True)
        Image.new("RGB", (40, 30), (200, 0, 0)).save(folder / "<b>.png")
    options = {"model.backbone.arch": dict(TINY["swin"], _delete_=True), "model.num_classes": 2}
    config = load_config("swin_tiny_imagenet", options | {"test_dataloader.num_workers": 0})
    densevit.test(config, save_untrained(config, tmp_path / "<i>.pth"), data_root=tmp_path, work_dir=tmp_path)
    page = Page(tmp_path)
    assert {name.replace("/", "") for name in MARKUP} <= set(page.texts) and "<b>.png" in page.text
    assert not page.tags & {"onerror", "script", "i", "href"}
    (picture,) = page.pictures  # the two images are alike, so one is wrong
    assert np.allclose(np.asarray(picture), (200, 0, 0), atol=3)
