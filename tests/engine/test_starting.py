import os

import pytest
import torch
from tiny_detectors import tiny_config
from tiny_runs import assert_same_run, names_in, newest, score, train
from untrained import save_untrained

from densevit.checkpoints.filling import under
from densevit.configure.loading import load_config
from densevit.engine.training.starting import initialise, start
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


def test_a_model_of_another_size_gives_its_backbone_only_when_asked(upernet, finished, tmp_path):
    wider, file = dict(STILL, model__decode_head__channels=16), finished / "iter_4.pth"
    with pytest.raises(SystemExit, match=r"another size.*--pretrained backbone:"):
        train(upernet, tmp_path, "--pretrained", file, **wider)
    started = train(upernet, tmp_path, "--pretrained", f"backbone:{file}", **wider)
    states = (weights(each["state_dict"], "backbone.") for each in (started, newest(finished)))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("upernet", {"conv_seg"}), ("mask_rcnn", {"fc_cls", "fc_reg", "conv_logits"}), ("detr", {"classes"})],
)
@pytest.mark.parametrize("change", ["none", "order", "name"])
def test_class_layers_are_kept_only_for_the_same_classes(request, tmp_path, name, layers, change):
    config = load_config(request.getfixturevalue(name))
    own = config.train_dataloader.dataset.metainfo.classes
    classes = dict(none=[each.upper() for each in own], order=own[::-1], name=[*own[:-1], "zebra"])[change]
    trained = torch.load(file := save_untrained(config, tmp_path / "w.pth", classes=classes))["state_dict"]
    initialise(model := build_model(config), str(file), config)
    new = {key.split(".")[-2] for key, value in model.state_dict().items() if not value.equal(trained[key])}
    assert new == (set() if change == "none" else layers)


@pytest.mark.parametrize("name", ["ours", "mmdet::faster_rcnn/faster-rcnn_r50-caffe_fpn_1x_coco.py"])
def test_no_random_weight_or_statistic_is_frozen(upernet, name):
    frozen = {"model.backbone.frozen_stages": 2, "model.backbone.norm_eval": True}
    config = load_config(upernet, frozen) if name == "ours" else tiny_config(name)
    if name != "ours":
        config.model.backbone.update(frozen_stages=1, norm_cfg=dict(type="BN", requires_grad=False))
    start(model := build_model(config), config, None)
    assert all(part.training for part in model.train().backbone.modules())
    assert all(parameter.requires_grad for parameter in model.backbone.parameters())


def test_the_folded_norms_of_a_random_resnet_learn_and_resume(detr, tmp_path):
    whole = train(detr, tmp_path / "a", train_cfg__max_epochs=2, val_dataloader=None)
    shifts = [value for key, value in whole["state_dict"].items() if key.endswith(".shift")]
    assert shifts and all(shift.any() for shift in shifts)
    train(detr, tmp_path / "b", train_cfg__max_epochs=1, val_dataloader=None)
    assert_same_run(
        train(detr, tmp_path / "b", "--resume", train_cfg__max_epochs=2, val_dataloader=None), whole
    )


def test_a_resumed_run_stays_thawed_and_trained_weights_stay_frozen(upernet, finished, tmp_path):
    frozen = dict(model__backbone__frozen_stages=2, model__backbone__norm_eval=True, val_dataloader=None)
    train(upernet, tmp_path / "a", train_cfg__max_iters=2, **frozen)
    assert_same_run(train(upernet, tmp_path / "a", "--resume", **frozen), newest(finished))
    tuned = train(
        upernet, tmp_path / "b", "--pretrained", finished / "iter_4.pth", train_cfg__max_iters=1, **frozen
    )
    stems = (under(each["state_dict"], "backbone.stem.") for each in (tuned, newest(finished)))
    assert all(value.equal(other) for value, other in zip(*map(dict.values, stems), strict=True))
