"""From a folder to a model, by the commands alone."""

import json
import math

import numpy as np
import pytest
from labelled import bands, coco, init, photo, save, write_coco, write_pairs
from PIL import Image
from tiny_detr import BACKBONE, TRANSFORMER
from tiny_runs import SEGMENTATION, history, score, train

import densevit
from densevit import cli
from densevit.checkpoints.format import class_names
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.configure.writing import write_config

NAMES = ['it\'s "é" \\n 道', "x[bold] <i> $\\x{$ {{fileDirname}} {{$HOME:x}}"]
TINY = {
    "mpvit_upernet_ade20k": SEGMENTATION,
    "mpvit_maskrcnn_coco": {
        "model.backbone.arch": SEGMENTATION["model.backbone.arch"],
        "model.neck": dict(in_channels=[8] * 4, out_channels=8),
        "model.rpn_head": dict(in_channels=8, feat_channels=8),
        "model.roi_head.bbox_roi_extractor.out_channels": 8,
        "model.roi_head.mask_roi_extractor.out_channels": 8,
        "model.roi_head.bbox_head": dict(in_channels=8, fc_out_channels=16),
        "model.roi_head.mask_head": dict(in_channels=8, conv_out_channels=8, num_convs=1),
    },
    "mpvit_small_imagenet": {"model.backbone.arch": SEGMENTATION["model.backbone.arch"]},
    "detr_swin_tiny_coco": {
        "model.backbone": dict(BACKBONE, _delete_=True),
        "model.transformer": TRANSFORMER,
    },
}


def tiny_start(name, folder):
    """A shipped config with a tiny model, small images and two steps."""
    config = load_config(name, {key: dict(v) if isinstance(v, dict) else v for key, v in TINY[name].items()})
    for part in dicts_in(list(config.values())):
        small = dict(scale=(96, 64), scales=[(96, 64)], crop_size=(48, 48), num_workers=0)
        small["size"] = 48 if "View" in str(part.get("type")) else (48, 48)
        part.update({key: value for key, value in small.items() if key in part and "ratios" not in part})
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=2)
    write_config(config, folder / "start.py")
    return folder / "start.py"


def names_for(kind):
    return [name.replace("\\", "") for name in NAMES] if kind == "folders" else NAMES


def write_data(root, kind):
    if kind == "masks":
        write_pairs(root, bands([0, 255]), "images", "masks", count=5)
        (root / "classes.txt").write_text("\n".join(NAMES), "utf-8")
    elif kind == "folders":
        for number in range(10):
            save(photo(seed=number), root / names_for(kind)[number % 2] / f"{number}.jpg")
    else:
        content = coco(list(enumerate(NAMES)), count=5)
        del content["annotations"][:2]
        for annotation in content["annotations"] if kind == "boxes" else ():
            annotation["segmentation"] = []
        write_coco(root, content, "result.json", "images")


@pytest.mark.parametrize(
    ("name", "kind", "metric"),
    [
        ("mpvit_upernet_ade20k", "masks", "mIoU"),
        ("mpvit_maskrcnn_coco", "polygons", "coco/segm_mAP"),
        ("mpvit_maskrcnn_coco", "boxes", "coco/bbox_mAP"),
        ("detr_swin_tiny_coco", "boxes", "coco/bbox_mAP"),
        ("mpvit_small_imagenet", "folders", "accuracy/top1"),
    ],
)
def test_init_check_train_and_test(tmp_path, capsys, monkeypatch, name, kind, metric):
    monkeypatch.setenv("COLUMNS", "200")
    root, work = tmp_path / "mes données", tmp_path / "work"
    write_data(root, kind)
    files = sorted(root.rglob("*"))
    config = init(tiny_start(name, tmp_path), root).filename
    capsys.readouterr()
    cli.main(["check", config, "--out", str(tmp_path / "check")])
    printed = capsys.readouterr().out
    assert all(name.replace("<", r"\<") in printed for name in names_for(kind))
    assert np.asarray(Image.open(tmp_path / "check/samples.png")).std() > 20

    checkpoint = train(config, work, "--pretrained", "none")
    assert list(class_names(checkpoint["meta"])) == names_for(kind)
    assert checkpoint["meta"]["iter"] == 2
    assert "NaN" not in json.dumps(history(work))
    scores = score(config, work, work / "best.pth")
    assert math.isfinite(scores[metric])
    assert sorted(root.rglob("*")) == files
    moved = root.rename(tmp_path / "moved")
    assert densevit.test(work / "best.pth", data_root=moved, work_dir=work)[metric] == scores[metric]


def test_check_counts_classes_and_lists_every_fault_and_train_refuses_them(tmp_path, capsys):
    root = tmp_path / "data"
    for split, count in dict(train=14, val=2).items():
        write_pairs(root, bands([0, 1, 1]), f"images/{split}", f"masks/{split}", count)
    config = init(tiny_start("mpvit_upernet_ade20k", tmp_path), root).filename
    for number in range(12):
        save(bands([0, 1, 9]), root / f"masks/train/{number}.png")
    capsys.readouterr()
    with pytest.raises(SystemExit, match=r"would stop training.*problems\.txt"):
        cli.main(["check", config, "--out", str(tmp_path / "check")])
    printed = capsys.readouterr().out
    assert "foreground 8,192 14 2,048 2" in " ".join(printed.replace("|", " ").split())
    assert (printed.count(".png: 9"), (tmp_path / "check/problems.txt").read_text().count(".png: 9")) == (
        10,
        12,
    )
    with pytest.raises(SystemExit, match=r"outside the 2 classes(?s:.*)0\.png: 9"):
        train(config, tmp_path / "work", "--pretrained", "none")
    assert not list(tmp_path.glob("work/*.pth"))


def test_init_swaps_the_backbone_and_overwrites_nothing(tmp_path, capsys):
    out = tmp_path / "my.py"
    command = ["init", "mpvit_upernet_ade20k", "--backbone", "swin_tiny", "--out", str(out)]
    cli.main(command)
    assert load_config(out).model.decode_head.in_channels == [96, 192, 384, 768]
    assert "swin" in capsys.readouterr().out.lower()
    out.write_text("edited")
    with pytest.raises(SystemExit, match="already exists"):
        cli.main(command)
    assert out.read_text() == "edited"
