"""Runs that the released code makes of the headline models test to the same scores here, and resume."""

import io
import json
import os
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from manual import ROOT

import densevit
from densevit.configure.loading import load_config
from densevit.trained import load_trained

pytestmark = pytest.mark.slow

RELEASE = "c12cde3"
SHORT = """
_base_ = {base!r}
val_pipeline = _base_.val_dataloader.dataset.pipeline
val_pipeline[1].scale = (320, 192)
train_dataloader = dict(batch_size=2, num_workers=0, persistent_workers=False, dataset=dict({training}))
val_dataloader = dict(num_workers=0, persistent_workers=False, dataset=dict(indices=6, pipeline=val_pipeline))
test_dataloader = val_dataloader
auto_scale_lr = dict(base_batch_size=2)
train_cfg = dict(_delete_=True, type="IterBasedTrainLoop", max_iters=4, val_interval=4)
param_scheduler = [dict(type="LinearLR", start_factor=0.5, by_epoch=False, end=4)]
default_hooks = dict(checkpoint=dict(interval=2))
randomness = dict(seed=0)
model = dict({model})
"""
MASKS = """pipeline=[
    dict(type="densevit.LoadImage"),
    dict(type="densevit.LoadMask"),
    dict(type="RandomResize", scale=(320, 192), ratio_range=(0.8, 1.5), keep_ratio=True),
    dict(type="RandomCrop", crop_size=(128, 128), cat_max_ratio=0.75),
    dict(type="PhotoMetricDistortion"),
    dict(type="PackSegInputs"),
]"""
OBJECTS = """pipeline=[
    dict(type="densevit.LoadImage"),
    dict(type="LoadAnnotations", with_mask=True),
    dict(type="Resize", scale=(256, 160), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]"""
# The two versions draw their dropout differently, so it is off.
UPERNET = """
    backbone=dict(drop_path_rate=0.0),
    decode_head=dict(dropout_ratio=0),
    auxiliary_head=dict(dropout_ratio=0),
    data_preprocessor=dict(size=(128, 128)),
"""
# Among a thousand proposals of an untrained head, rounding decides the order and so the sample. The release
# then differs from itself by a third with another number of threads.
MASK_RCNN = """
    backbone=dict(drop_path_rate=0.0),
    train_cfg=dict(rpn_proposal=dict(max_per_img=16), rcnn=dict(sampler=dict(num=32))),
    test_cfg=dict(rpn=dict(max_per_img=50), rcnn=dict(score_thr=0.0, max_per_img=10)),
"""
HEADLINES = {  # the data, the starting weights, the training pipeline and the changes to the model
    "mpvit_upernet_ade20k": ("ade/ADEChallengeData2016", "none", MASKS, UPERNET),
    "mpvit_maskrcnn_coco": ("coco", "none", OBJECTS, MASK_RCNN),
    "detr_r50_coco": ("coco", "hf:facebook/detr-resnet-50", OBJECTS, "transformer=dict(dropout=0.0)"),
}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(
        ["git", "archive", RELEASE, "densevit", "configs"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"the repository's history lacks {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def run_released(release, *commands):
    code = f"from densevit.cli import main\nfor words in {commands!r}: assert not main(words), words"
    subprocess.run([sys.executable, "-c", code], env=os.environ | dict(PYTHONPATH=str(release)), check=True)


def detections(prefix):
    with open(f"{prefix}.bbox.json") as file:
        return np.array([[d["image_id"], d["category_id"], d["score"], *d["bbox"]] for d in json.load(file)])


def weights(config, path):
    """In today's order, whatever the file calls them."""
    model = load_trained(load_config(config), path).model
    return torch.cat([x.detach().flatten() for x in model.parameters() if x.ndim > 1])


@pytest.mark.parametrize("name", HEADLINES)
def test_a_released_run_scores_the_same_and_resumes(name, release, shared, tmp_path, monkeypatch):
    data, start, training, model = HEADLINES[name]
    monkeypatch.chdir(tmp_path)
    base = str(release / "configs" / f"{name}.py")
    (tmp_path / "short.py").write_text(SHORT.format(base=base, training=training, model=model))
    finds_objects = data == "coco"
    written = ["--cfg-options", "test_evaluator.outfile_prefix=then"] * finds_objects
    root = ["--data-root", str(shared / "data" / data)]
    run_released(
        release,
        ["train", "short.py", *root, "--pretrained", start, "--work-dir", "run"],
        ["test", "short.py", "run/iter_4.pth", *root, "--work-dir", "scored", *written],
    )
    then = json.loads((tmp_path / "scored" / "metrics.json").read_bytes())
    assert then

    (saved,) = tmp_path.glob("run/*/config.py")
    options = {"test_evaluator.outfile_prefix": "now"} if finds_objects else {}
    for model in ([saved, "run/iter_4.pth"], ["run/best.pth"]):
        now = densevit.test(*model, cfg_options=options)
        assert {key: now[key] for key in then} == pytest.approx(then, abs=1e-6)
        if finds_objects:  # a model that has learnt nothing scores 0 whatever it predicts
            assert len(detections("then")) >= 60
            gaps = np.abs(detections("now") - detections("then"))
            assert gaps[:, :3].max() < 1e-3 and gaps[:, 3:].max() < 0.1  # ids and scores; boxes in pixels

    resumed = densevit.train(saved, resume="run/iter_2.pth", work_dir="resumed").last_checkpoint
    assert torch.load(resumed)["meta"]["iter"] == 4
    before, theirs, ours = (weights(saved, path) for path in ("run/iter_2.pth", "run/iter_4.pth", resumed))
    assert (ours - theirs).norm() < 0.05 * (theirs - before).norm()
