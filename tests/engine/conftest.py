import pytest
import tiny_runs

from densevit.engine.training.history import History


@pytest.fixture(scope="session")
def upernet(tmp_path_factory):
    return tiny_runs.segmentation_config(tmp_path_factory.mktemp("upernet"))


@pytest.fixture(scope="session")
def mask_rcnn(tmp_path_factory):
    return tiny_runs.mask_rcnn_config(tmp_path_factory.mktemp("mask_rcnn"))


@pytest.fixture(scope="session")
def detr(tmp_path_factory):
    return tiny_runs.detr_config(tmp_path_factory.mktemp("detr"))


@pytest.fixture(scope="session")
def finished(upernet, tmp_path_factory):
    """The folder of an uninterrupted run that saved after each of its 4 steps. Tests only read it."""
    work = tmp_path_factory.mktemp("finished")
    every_step = dict(default_hooks__checkpoint__interval=1, default_hooks__checkpoint__max_keep_ckpts=-1)
    tiny_runs.train(upernet, work, "--tensorboard", **every_step)
    return work


@pytest.fixture(autouse=True)
def no_curves(monkeypatch):
    """Drawing takes as long as a tiny run. `finished` is made before this, and has its curves."""
    monkeypatch.setattr(History, "draw", lambda self, folder: None)
