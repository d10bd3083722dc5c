"""A new user's first commands, each in a fresh process, as far as they go without a network."""

import json
import subprocess
import sys

import pytest
from tiny_runs import write_rectangles

from densevit.data.scenes import CLASSES

pytestmark = pytest.mark.slow

MOST_LINES = 45
RESIZES = (("train", 2), ("val", 1), ("test", 1))  # their places in mmdet's pipelines
NOISE = ("Warning", "deprecat", "Traceback", "mmengine - ", "dict(")


@pytest.fixture
def densevit(tmp_path):
    def run(line):
        done = subprocess.run(
            [sys.executable, "-m", "densevit", *line.split()],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        lines = [line for line in done.stdout.splitlines() if not line.endswith(" left")]  # bar progress
        assert len(lines) <= MOST_LINES and not any(word in done.stdout for word in NOISE), done.stdout
        return done.stdout

    return run


def test_from_the_demo_to_an_export(densevit, tmp_path):
    assert "No problems found" in densevit("doctor")
    assert "mIoU on 48 unseen scenes" in densevit("demo --cfg-options train_cfg.max_iters=10")

    scenes = tmp_path / "work_dirs" / "demo" / "scenes"
    (scenes / "classes.txt").write_text("\n".join(f"{n} {name}" for n, name in enumerate(["void", *CLASSES])))
    densevit("init demo --backbone pvtv2_b0 --data-root work_dirs/demo/scenes --out my.py")
    assert "No faults" in densevit("check my.py")
    densevit("train my.py --pretrained none --cfg-options train_cfg.max_iters=2")
    scores = densevit("test my.py work_dirs/my/best.pth")
    assert all(name in scores for name in CLASSES)
    densevit("predict my.py work_dirs/my/best.pth work_dirs/demo/scenes/images/validation --out results")
    assert len(json.loads((tmp_path / "results" / "results.json").read_bytes())) == 48

    densevit("benchmark demo --size 64 64 --repeats 1")
    densevit("analyze demo=work_dirs/demo/best.pth --images 4 --out report")
    densevit("export demo work_dirs/demo/best.pth --size 96 96 --out demo.onnx")
    for name in ("work_dirs/benchmark/benchmark.md", "report/report.html", "demo.onnx"):
        assert (tmp_path / name).stat().st_size


def test_a_stock_detector_with_our_backbone_on_own_boxes(densevit, tmp_path):
    write_rectangles(tmp_path / "pets", train=4, val=2)
    stock = "mmdet::retinanet/retinanet_r50_fpn_1x_coco.py"
    small = " ".join(f"{split}_dataloader.dataset.pipeline.{step}.scale=(96,96)" for split, step in RESIZES)
    densevit(f"init {stock} --backbone pvtv2_b0 --data-root pets --out my.py --cfg-options {small}")
    densevit("train my.py --pretrained none --cfg-options train_cfg.max_iters=2")
    scores = densevit("test my.py work_dirs/my/best.pth")
    assert "cat" in scores and "dog" in scores  # the table of AP by class
