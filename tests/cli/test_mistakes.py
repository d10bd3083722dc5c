"""A newcomer's slips end in one short message."""

from pathlib import Path

import pytest
from tiny_runs import segmentation_config

from densevit.cli import main

TRAIN = "train tiny.py --cfg-options"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    segmentation_config(folder)
    Path(folder, "blank.py").touch()
    Path(folder, "best.pth").touch()
    return folder


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train nothing", "such as demo, detection, segmentation"),
        ("train upernet", "mpvit_upernet_ade20k"),
        ("train tiny.py --device gpu", "auto, cpu, cuda"),
        ("test best.pth tiny.py", "The config comes first"),
        ("search blank.py", "needs a classifier"),
        (f"{TRAIN} max_iters=2", "such as train_cfg.max_iters"),
        (f"{TRAIN} optimizer.lr=0.1", "such as optim_wrapper.optimizer.lr"),
        (f"{TRAIN} train_loader.batch_size=1", "Did you mean train_dataloader"),
        (f"{TRAIN} optim_wrapper.optimizer.type=adamw", "AdamW"),
        (f"{TRAIN} model.backbone.arch.widths=(16,16,16,16)", "takes 8 channels, and is given 16"),
    ],
)
def test_a_slip_names_its_remedy(line, message, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(SystemExit, match=message) as stop:
        main(line.split())
    assert len(stop.value.code.replace(str(Path(__file__).parents[2]), "")) < 250
