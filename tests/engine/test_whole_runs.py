"""Shipped and stock configs on real images."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from mmengine.runner import Runner
from PIL import Image
from tiny_runs import arguments, history, newest, score, train

from densevit import cli
from densevit.configure.loading import load_config

ROOT = Path(__file__).parents[2]


def test_a_stock_runner_trains_a_shipped_config_from_our_checkpoint(upernet, finished, tmp_path):
    options = dict(work_dir=str(tmp_path), load_from=str(finished / "iter_4.pth"))
    runner = Runner.from_cfg(load_config(upernet, options | {"train_cfg.max_iters": 1}))
    assert runner.test() | {"step": 4} == history(finished)["val"][0]
    runner.train()
    assert score(upernet, tmp_path, tmp_path / "iter_1.pth") == runner.test()


@pytest.mark.slow
def test_the_headline_config_through_train_kill_resume_test_and_predict(shared, tmp_path):
    config, work = ROOT / "configs/mpvit_upernet_ade20k.py", tmp_path / "work"
    data = ["--data-root", shared / "data/ade"]
    options = {
        "auto_scale_lr.base_batch_size": 2,
        "train_dataloader.dataset.pipeline.3.crop_size": "(96,96)",
        "model.data_preprocessor.size": "(96,96)",
        "val_dataloader.dataset.pipeline.1.scale": "(256,96)",
        "test_dataloader.dataset.pipeline.1.scale": "(256,96)",
        "train_cfg.max_iters": 6,
        "default_hooks.checkpoint.interval": 3,
    }
    _, *words = arguments("train", config, work, *data, "--pretrained", "none", **options)
    with subprocess.Popen(
        [sys.executable, ROOT / "tools/train.py", *words], stdout=subprocess.PIPE, text=True
    ) as run:
        next(line for line in run.stdout if line.startswith("step 4/6"))
        run.kill()
    assert run.returncode == -signal.SIGKILL and newest(work)["meta"]["iter"] == 3

    checkpoint = train(config, work, *data, "--resume", **options)
    assert len(checkpoint["meta"]["dataset_meta"]["classes"]) == 150
    assert [row["step"] for row in history(work)["train"]] == [1, 2, 3, 4, 5, 6]
    assert [score(config, work, work / "best.pth", *data, **options) | {"step": 6}] == history(work)["val"]

    image = min((shared / "data/ade/ADEChallengeData2016/images/validation").iterdir())
    cli.main(["predict", str(config), str(work / "best.pth"), str(image), "--out", str(tmp_path / "out")])
    assert {Image.open(path).size for path in (tmp_path / "out").rglob("*.png")} == {Image.open(image).size}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "data", "metric", "options"),
    [
        (
            "mmseg::upernet/upernet_r18_4xb4-80k_ade20k-512x512.py",
            "ade",
            "mIoU",
            {
                "train_cfg.max_iters": 2,
                "train_dataloader.dataset.pipeline.3.crop_size": "(64,64)",
                "model.data_preprocessor.size": "(64,64)",
                "model.decode_head.channels": 16,
            },
        ),
        (
            "mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
            "coco",
            "coco/bbox_mAP",
            {
                "train_cfg.max_epochs": 1,
                "train_dataloader.dataset.indices": 16,
                "train_dataloader.dataset.pipeline.2.scale": "(96,64)",
                "model.train_cfg.rcnn.sampler.num": 8,
                "model.test_cfg.rpn.max_per_img": 4,
                "model.test_cfg.rcnn.score_thr": 0,
                "model.test_cfg.rcnn.max_per_img": 4,
            },
        ),
    ],
)
def test_a_stock_config(shared, tmp_path, capfd, config, data, metric, options):
    for split in ("val", "test"):
        options[f"{split}_dataloader.dataset.indices"] = 2
        options[f"{split}_dataloader.dataset.pipeline.1.scale"] = "(96,64)"
    flags = ["--data-root", shared / "data" / data]
    batch = train(config, tmp_path, *flags, "--pretrained", "none", **options)["meta"]["batch"]
    assert batch["size"] * batch["passes"] == 16
    out, err = capfd.readouterr()
    assert len(out.splitlines()) < 15 and not err
    assert (
        score(config, tmp_path, tmp_path / "best.pth", *flags, **options)[metric]
        == history(tmp_path)["val"][0][metric]
    )
