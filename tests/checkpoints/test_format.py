import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import Config, ConfigDict
from tiny_runs import score, train

from densevit.checkpoints.format import FORMAT_VERSION, check_resumable, class_names, write_checkpoint
from densevit.data.scenes import CLASSES, write_scenes
from densevit.errors import UserError

# Written by 0.1.0 after 400 steps on generated scenes. Later releases must open it, so never remake it.
FIRST_FORMAT = Path(__file__).with_name("format_1.pth")


def test_a_checkpoint_holds_only_what_plain_torch_opens(tmp_path):
    classes = ('a "b"', "café", "{{c}}")
    described = ConfigDict(classes=classes, palette=np.eye(3, dtype=np.uint8), ids=Counter(a=np.int64(2)))
    meta = dict(dataset_meta=described, root=Path("data"), score=np.float32(0.5))
    write_checkpoint(dict(meta=meta, state_dict=torch.nn.Linear(2, 2).state_dict()), tmp_path / "a.pth")
    checkpoint = torch.load(tmp_path / "a.pth", weights_only=True)
    assert class_names(checkpoint["meta"]) == classes
    assert json.loads(json.dumps(checkpoint["meta"]))["format_version"] == FORMAT_VERSION
    assert [path.name for path in tmp_path.iterdir()] == ["a.pth"]


def test_a_later_format_is_not_resumed():
    with pytest.raises(UserError, match="newer densevit"):
        check_resumable(dict(meta=dict(format_version=FORMAT_VERSION + 1), optimizer={}), "a.pth")


def test_the_first_format_still_scores_and_resumes(tmp_path):
    checkpoint = torch.load(FIRST_FORMAT, weights_only=True)
    assert (checkpoint["meta"]["format_version"], tuple(class_names(checkpoint["meta"]))) == (1, CLASSES)
    config = tmp_path / "own.py"
    config.write_text(checkpoint["meta"]["cfg"])
    assert Config.fromfile(config).model.backbone.type == "densevit.MPViT"
    data = ["--data-root", write_scenes(tmp_path / "data", size=(64, 56), seed=1)]
    assert score(config, tmp_path, FIRST_FORMAT, *data)["aAcc"] > 70  # the commonest class has under 45
    resumed = train(config, tmp_path, *data, "--resume", FIRST_FORMAT, train_cfg__max_iters=401)
    assert {state["step"].item() for state in resumed["optimizer"]["state"].values()} == {401}
