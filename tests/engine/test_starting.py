import os

import pytest
import torch
from tiny_runs import names_in, newest, score, train

from densevit.checkpoints.filling import under
from densevit.configure.loading import load_config
from densevit.engine.training.starting import initialise
from densevit.errors import UserError
from densevit.models.build import build_model

STILL = dict(train_cfg__max_iters=1, optim_wrapper__optimizer__lr=0, val_dataloader=None)
STOCK = {
    "resnet": (
        "mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py",
        {"model.pretrained": None, "model.backbone.stem_channels": 4, "model.backbone.base_channels": 4},
    ),
    "swin": (
        "mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py",
        {
            "model.backbone.embed_dims": 3,
            "model.backbone.depths": [1] * 4,
            "model.backbone.convert_weights": False,
        },
    ),
}


def weights(state, prefix):
    return {key: value for key, value in under(state, prefix).items() if key.endswith("weight")}


@pytest.fixture
def wanting(upernet, tmp_path):
    """A config whose backbone weights cannot be had."""
    init_cfg = dict(type="Pretrained", checkpoint=str(tmp_path / "absent.pth"))
    path = tmp_path / "wanting.py"
    path.write_text(f"_base_ = {str(upernet)!r}\nmodel = dict(backbone=dict(init_cfg={init_cfg!r}))\n")
    return path


def test_a_whole_model_as_pretrained_needs_no_backbone_weights(wanting, finished, tmp_path):
    with pytest.raises(SystemExit, match=r"absent\.pth"):
        train(wanting, tmp_path, **STILL)
    trained = weights(newest(finished)["state_dict"], "")
    for flags, options in [
        (["--pretrained", finished / "best.pth"], {}),
        ([], dict(load_from=finished / "best.pth")),
    ]:
        started = train(wanting, tmp_path, *flags, **options, **STILL)
        torch.testing.assert_close(weights(started["state_dict"], ""), trained, rtol=0, atol=0)
        assert started["meta"]["iter"] == 1


def test_a_backbone_as_pretrained_fills_the_backbone(wanting, finished, tmp_path, capsys):
    trained = newest(finished)["state_dict"]
    torch.save({"model": under(trained, "backbone.")}, tmp_path / "backbone.pth")
    started = train(wanting, tmp_path / "work", "--pretrained", tmp_path / "backbone.pth", **STILL)[
        "state_dict"
    ]
    torch.testing.assert_close(weights(started, "backbone."), weights(trained, "backbone."), rtol=0, atol=0)
    assert not torch.equal(started["decode_head.conv_seg.weight"], trained["decode_head.conv_seg.weight"])
    assert "tensors of MPViT from" in capsys.readouterr().out


def test_resuming_and_testing_need_no_backbone_weights(wanting, finished, tmp_path):
    train(wanting, tmp_path, "--resume", finished / "iter_3.pth")
    assert "iter_4.pth" in names_in(tmp_path)
    assert "mIoU" in score(wanting, tmp_path, finished / "best.pth")


@pytest.mark.parametrize("name", STOCK)
def test_a_stock_backbone_is_filled_or_refused(tmp_path, name):
    path = tmp_path / "backbone.pth"
    config = load_config(*STOCK[name])
    config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=str(path))
    state = {
        key: torch.randint_like(value, 9) for key, value in build_model(config).backbone.state_dict().items()
    }
    prefix = "backbone." if name == "swin" else ""  # as mmdet's Swin expects
    torch.save({prefix + key: value for key, value in state.items()}, path)
    model = build_model(config)
    initialise(model, None)
    torch.testing.assert_close(weights(model.backbone.state_dict(), ""), weights(state, ""), rtol=0, atol=0)
    torch.save({prefix + key: value for key, value in list(state.items())[:-12]}, path)
    with pytest.raises(UserError, match="would stay unfilled"):
        initialise(build_model(config), None)
    torch.save({"state_dict": state, "hook": os.getcwd}, path)
    with pytest.raises(UserError, match="is refused"):
        initialise(build_model(config), None)
