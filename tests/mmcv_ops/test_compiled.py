"""Against a compiled mmcv. DENSEVIT_COMPILED_PYTHON names an interpreter that has one, such as conda-forge's:

    micromamba create -y -p compiled -c conda-forge python=3.11 "mmcv=2.2.0=cpu*" mmdet=3.3.0 \\
        "torchvision=*=cpu*" pip
    compiled/bin/pip install --no-deps mmsegmentation==1.2.2
    compiled/bin/pip install prettytable ftfy safetensors huggingface-hub hotcoco
    DENSEVIT_COMPILED_PYTHON=$PWD/compiled/bin/python pytest -m slow tests/mmcv_ops/test_compiled.py

mmdet and mmseg refuse mmcv 2.2.0 by its number, so the tests call it 2.1.0 before they import them.
"""

import os
import subprocess
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import against_compiled
import pytest
import torch
from tiny_backbones import TINY
from tiny_runs import write_rectangles

from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.configure.writing import write_config
from densevit.data.scenes import write_scenes

PYTHON = os.environ.get("DENSEVIT_COMPILED_PYTHON", "")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not PYTHON, reason="DENSEVIT_COMPILED_PYTHON is not set")]


def write_with_mpvit(config, path, data):
    """A stock config with our backbone put in by hand, for two steps on small images."""
    config.custom_imports = dict(imports=["densevit"])
    config.model.backbone = dict(type="densevit.MPViT", arch=TINY["mpvit"])
    for part in dicts_in([config.model, config.train_dataloader, config.val_dataloader]):
        small = dict(
            data_root=str(data), num_workers=0, persistent_workers=False, batch_size=2, dropout_ratio=0
        )
        part.update({key: value for key, value in small.items() if key in part})
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.sampler.shuffle = False
        kept = ("LoadImageFromFile", "LoadAnnotations", "PackDetInputs", "PackSegInputs", "Resize")
        loader.dataset.pipeline = [step for step in loader.dataset.pipeline if step["type"] in kept]
        for step in loader.dataset.pipeline:
            step.update(dict(scale=(80, 64)) if "scale" in step else {})
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=2, val_interval=2)
    config.test_cfg = config.test_dataloader = config.test_evaluator = config.param_scheduler = None
    config.optim_wrapper.optimizer.lr = 1e-4
    config.work_dir = str(path.with_suffix(""))
    write_config(config, path)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Ours, then the compiled mmcv's."""
    folder = tmp_path_factory.mktemp("compiled")
    data, widths = write_rectangles(folder / "coco", train=4, val=2), [16, 24, 24, 24]
    every_candidate = dict(num=10**4, pos_fraction=0.5)  # so that sampling is not random
    options = {
        "model.neck.in_channels": widths,
        "model.roi_head": dict(bbox_head=dict(num_classes=2), mask_head=dict(num_classes=2, num_convs=1)),
        "model.train_cfg": dict(rpn=dict(sampler=every_candidate), rcnn=dict(sampler=every_candidate)),
        "model.train_cfg.rpn_proposal.max_per_img": 20,
        "model.test_cfg": dict(rpn=dict(max_per_img=20), rcnn=dict(score_thr=0, max_per_img=5)),
        "val_evaluator.ann_file": str(data / "annotations/instances_val2017.json"),
    }
    write_with_mpvit(
        load_config("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", options), folder / "det.py", data
    )
    options = {
        "model.pretrained": None,
        "model.data_preprocessor.size": (64, 80),
        "model.decode_head": dict(in_channels=widths, channels=16),
        "model.auxiliary_head": dict(in_channels=24, channels=16),
    }
    upernet = load_config("mmseg::upernet/upernet_r50_4xb4-80k_ade20k-512x512.py", options)
    write_with_mpvit(upernet, folder / "seg.py", write_scenes(folder / "ade", train=4, val=2, size=(80, 64)))

    environment = dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2]))
    subprocess.run([PYTHON, against_compiled.__file__, folder], env=environment, check=True, timeout=900)
    return against_compiled.everything(folder), torch.load(folder / "compiled.pt")


def test_a_compiled_extension_is_left_alone(results):
    assert results[1]["extension"].endswith(tuple(EXTENSION_SUFFIXES))


def test_operations_equal_the_compiled_ones(results):
    torch.testing.assert_close(results[0]["operations"], results[1]["operations"])


@pytest.mark.parametrize(("host", "score"), [("det", "val/coco/segm_mAP"), ("seg", "val/mIoU")])
def test_mpvit_trains_alike_in_an_unmodified_runner(results, host, score):
    ours, compiled = (result[host] for result in results)
    assert compiled["losses"] == pytest.approx(ours["losses"], rel=1e-4)
    assert score in compiled["scores"]
