from pathlib import Path

import pytest
import torch

from densevit.checkpoints.statements import stored_config
from densevit.configure.writing import config_text
from densevit.data.scenes import write_scenes

FIRST_FORMAT = Path(__file__).parents[1] / "checkpoints" / "format_1.pth"


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes") / "data", train=4, val=3, size=(64, 56), seed=1)


@pytest.fixture(scope="session")
def model():
    """A trained UperNet, as the first release saved it."""
    return FIRST_FORMAT


@pytest.fixture
def edited(tmp_path):
    """Saves that model with options in its stored config, or after a function has edited the checkpoint."""
    from mmengine import Config

    def save(change):
        checkpoint = torch.load(FIRST_FORMAT, weights_only=True)
        if callable(change):
            change(checkpoint)
        else:
            config = Config(stored_config(checkpoint))
            config.merge_from_dict(change)
            checkpoint["meta"]["cfg"] = config_text(config)
        torch.save(checkpoint, tmp_path / "edited.pth")
        return tmp_path / "edited.pth"

    return save


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
