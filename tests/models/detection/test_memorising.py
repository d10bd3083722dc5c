"""The whole detection path learns: tools/train.py, then tools/test.py, on four real images."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.configure.writing import write_config

TOOLS = Path(__file__).parents[3] / "tools"
IMAGES = [19, 25, 31, 42]  # 12 objects of 8 classes: kitchen goods, elephants, people, a bicycle and pets
STEPS, WIDTH = 400, 32


def small_config():
    config = load_config("mpvit_maskrcnn_coco")
    config.model.backbone.update(arch=dict(widths=(16, 32, 48, 64), depths=(1, 1, 1, 1)), drop_path_rate=0)
    for part in dicts_in(config.model):
        part.update({key: WIDTH for key in part if key.endswith("_channels")})
    config.merge_from_dict(
        {
            "model.neck.in_channels": [32, 48, 64, 64],
            "model.roi_head.bbox_head.fc_out_channels": 256,
            "model.roi_head.mask_head.num_convs": 2,
            "model.train_cfg.rpn_proposal": dict(nms_pre=300, max_per_img=200),
            "model.train_cfg.rcnn.sampler.num": 64,
            "model.test_cfg.rpn": dict(nms_pre=300, max_per_img=200),
            "optim_wrapper.optimizer.lr": 2e-3,
            "train_cfg": dict(max_iters=STEPS, val_interval=STEPS),
            "auto_scale_lr.base_batch_size": len(IMAGES),
            "randomness": dict(seed=0),
        }
    )
    config.param_scheduler[0].end = 20
    config.param_scheduler[1].milestones = [STEPS * 4 // 5]
    training = config.train_dataloader
    training.update(batch_size=len(IMAGES), batch_sampler=None)
    training.dataset.pipeline = [step for step in training.dataset.pipeline if step["type"] != "RandomFlip"]
    for loader in (training, config.val_dataloader, config.test_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.update(
            {key: training.dataset[key] for key in ("ann_file", "data_prefix")}, indices=IMAGES
        )
        for step in loader.dataset.pipeline:
            step.update(dict(scale=(192, 128)) if "scale" in step else {})
    return config


@pytest.mark.slow
def test_mask_rcnn_memorises_four_coco_images(shared, tmp_path):
    config, trained, tested = tmp_path / "small.py", tmp_path / "trained", tmp_path / "tested"
    write_config(small_config(), config)

    def run(tool, *arguments):
        command = [sys.executable, TOOLS / tool, config, *arguments, "--data-root", shared / "data/coco"]
        subprocess.run(command, check=True)

    run("train.py", "--work-dir", trained, "--pretrained", "none")
    run("test.py", trained / f"iter_{STEPS}.pth", "--work-dir", tested)
    figures = json.loads((tested / "metrics.json").read_text())
    assert figures["coco/bbox_mAP_50"] >= 0.8
    assert figures["coco/segm_mAP_50"] >= 0.8
