"""Weights as users bring them: in many wrappings, for another model, damaged, or unsafe."""

import argparse
import os

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import ConfigDict, MessageHub
from mmengine.runner import load_checkpoint
from torch import nn
from torchvision.models.resnet import BasicBlock, ResNet

import densevit
from densevit.checkpoints.filling import load_backbone, load_model, load_start
from densevit.checkpoints.reading import read_checkpoint
from densevit.errors import UserError

ARCH = dict(widths=(8, 8, 16, 16), depths=(1, 1, 2, 1))


def backbone(**changes):
    return densevit.MPViT(ARCH | changes)


def model(classes=3, width=4):
    head = nn.Sequential(nn.Conv2d(16, width, 1), nn.Conv2d(width, classes, 1))
    return nn.ModuleDict(dict(backbone=backbone(), head=head))


def saved(folder, content, **options):
    torch.save(content, folder / "weights.pth", **options)
    return folder / "weights.pth"


def prefixed(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.fixture(scope="module")
def source():
    return backbone()


@pytest.mark.parametrize("wrapper", [None, "model", "state_dict"])
@pytest.mark.parametrize(
    "prefix", ["", "module.", "backbone.", "backbone.bottom_up.backbone.", "module.backbone.0.backbone."]
)
def test_a_backbone_is_found_under_any_wrapper_and_prefix(source, wrapper, prefix, tmp_path):
    state = prefixed(prefix, source) | {"roi_head.conv.weight": torch.zeros(4, 3, 1, 1)}
    target = backbone()
    load_backbone(target, saved(tmp_path, {wrapper: state, "epoch": 3} if wrapper else state))
    assert_same(target, source)


@pytest.mark.parametrize("zipped", [True, False])
def test_ordinary_training_checkpoints_load(source, zipped, tmp_path):
    hub = MessageHub("checkpoint")
    hub.update_scalar("train/loss", 0.5)
    extras = dict(
        args=argparse.Namespace(lr=1e-3),
        message_hub=hub.state_dict(),
        meta=dict(palette=np.zeros((2, 3), np.uint8), best=np.float64(0.4), cfg=ConfigDict(a=dict(b=1))),
    )
    path = saved(
        tmp_path, dict(state_dict=source.state_dict(), **extras), _use_new_zipfile_serialization=zipped
    )
    target = backbone()
    load_model(target, path)
    checkpoint = read_checkpoint(path)
    assert_same(target, source)
    assert checkpoint["meta"]["best"] == 0.4
    assert checkpoint["meta"]["cfg"]["a"]["b"] == 1


def test_safetensors_load_whatever_the_file_is_called(source, tmp_path):
    safetensors.torch.save_file(source.state_dict(), tmp_path / "poids é.pth")
    target = backbone()
    load_backbone(target, tmp_path / "poids é.pth")
    assert_same(target, source)


@pytest.mark.parametrize(
    "change", [dict(widths=(8, 16, 16, 16)), dict(depths=(1, 1, 1, 1)), dict(depths=(1, 1, 3, 1))], ids=str
)
def test_another_size_is_named_and_changes_nothing(source, change, tmp_path):
    target = backbone(**change)
    before = {key: value.clone() for key, value in target.state_dict().items()}
    with pytest.raises(UserError, match="another size"):
        load_backbone(target, saved(tmp_path, source.state_dict()))
    torch.testing.assert_close(target.state_dict(), before)


def test_a_deeper_resnet_does_not_pass_for_a_shallower_one(tmp_path):
    deep, shallow = (ResNet(BasicBlock, [1, 1, blocks, 1]) for blocks in (2, 1))
    with pytest.raises(UserError, match="more blocks"):
        load_backbone(shallow, saved(tmp_path, deep.state_dict()))


def test_a_file_that_leaves_the_backbone_unfilled_is_an_error_in_the_hosts_loader_too(source, tmp_path):
    state = prefixed("backbone.", source)
    del state["backbone.stem.1.bn.bias"]
    with pytest.raises(UserError, match=r"unfilled, such as stem\.1\.bn\.bias"):
        load_checkpoint(model(), str(saved(tmp_path, state)))
    with pytest.raises(UserError, match="another model"):
        load_backbone(backbone(), saved(tmp_path, nn.Conv2d(3, 8, 3).state_dict()))


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
@given(kept=st.floats(0.01, 0.99))
def test_a_cut_off_file_is_named(save, kept, tmp_path_factory):
    path = tmp_path_factory.mktemp("cut") / "weights.pth"
    save({"weight": torch.randn(1000)}, path)
    os.truncate(path, int(kept * path.stat().st_size))
    with pytest.raises(UserError, match="cut off"):
        read_checkpoint(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (b"", "cut off"),
        (b"model = dict()\n", "neither"),
    ],
)
def test_a_file_that_is_not_weights_is_named(content, cause, tmp_path):
    (tmp_path / "weights.pth").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_checkpoint(tmp_path / "weights.pth")


@pytest.mark.parametrize("through_getattr", [False, True])
def test_a_pickle_that_names_a_callable_is_refused_and_not_run(through_getattr, tmp_path):
    class Call:
        def __reduce__(self):
            return (
                (getattr, (np.ndarray, "tofile")) if through_getattr else (os.mkdir, (str(tmp_path / "ran"),))
            )

    with pytest.raises(
        UserError, match=r"refused: .* would run " + ("its code" if through_getattr else r"\w+\.\w+")
    ):
        read_checkpoint(saved(tmp_path, {"model": {}, "extra": Call()}))
    assert not (tmp_path / "ran").exists()


def test_only_class_layers_are_new_for_other_classes(tmp_path):
    trained, target = model(classes=3), model(classes=7)
    path = saved(tmp_path, trained.state_dict())
    with pytest.raises(UserError, match=r"head\.1\.weight"):
        load_model(target, path)
    load_start(target, path)
    assert_same(target.backbone, trained.backbone)
    assert_same(target.head[0], trained.head[0])


def with_parts(width=4, **heads):
    neck = nn.ModuleDict(dict(lateral=nn.Conv2d(16, width, 1), mix=nn.Conv2d(width, width, 3)))
    heads = {name: nn.Conv2d(width, count, 1) for name, count in heads.items()}
    return nn.ModuleDict(dict(backbone=backbone(), neck=neck, **heads))


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (dict(width=6, head=3), "another size"),
        ({}, "incomplete"),
        (dict(width=6, head=3, more=1), "another size"),
    ],
)
def test_this_model_must_fit_whole(tmp_path, file, cause):
    with pytest.raises(UserError, match=f"{cause}.*--pretrained backbone:"):
        load_start(with_parts(head=3), saved(tmp_path, with_parts(**file).state_dict()))


@pytest.mark.parametrize("other", [model, lambda: with_parts(6, other_head=3)])
def test_another_architecture_gives_its_backbone(tmp_path, other):
    trained, target = other(), with_parts(head=3)
    load_start(target, saved(tmp_path, trained.state_dict()))
    assert_same(target.backbone, trained.backbone)


def test_a_box_detector_gives_all_but_the_mask_head(tmp_path):
    trained, target = with_parts(head=3), with_parts(head=3, mask_head=3)
    load_start(target, saved(tmp_path, trained.state_dict()))
    assert_same(target.neck, trained.neck)


def test_urls_are_cached_by_their_whole_address(source, server, tmp_path):
    models = {"a": source, "b": backbone()}
    for name, module in models.items():
        server.files[f"/{name}/weights.pth"] = saved(tmp_path, module.state_dict()).read_bytes()
        read_checkpoint(f"{server.url}/{name}/weights.pth")
    server.files.clear()
    for name, module in models.items():
        target = backbone()
        load_backbone(target, f"{server.url}/{name}/weights.pth")
        assert_same(target, module)
