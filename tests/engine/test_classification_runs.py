import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny_backbones import TINY
from tiny_classifiers import CLASSES, classifier_config, tiny_backbone, write_patterns
from tiny_runs import assert_same_run, history, score, segmentation_config, train

from densevit import cli
from densevit.configure.loading import load_config
from densevit.configure.writing import write_config

HALF = dict(mean=[127.5] * 3, std=[127.5] * 3)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_patterns(tmp_path_factory.mktemp("patterns"), train=4, val=2)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    """A ViT under DeiT's whole recipe, with Google's normalisation: its config, folder and checkpoint."""
    work = tmp_path_factory.mktemp("run")
    backbone = tiny_backbone("vit", drop_path_rate=0.1, dropout=0.1)
    config = classifier_config(work / "vit.py", data, backbone, data_preprocessor=HALF)
    return config, work, train(config, work, default_hooks__checkpoint__interval=2)


def test_test_and_predict_use_the_averaged_weights_that_validation_scored(run, data, tmp_path):
    config, work, checkpoint = run
    assert not torch.equal(
        checkpoint["state_dict"]["heads.0.weight"], checkpoint["ema_state_dict"]["module.heads.0.weight"]
    )
    scores = score(config, tmp_path, work / "best.pth")
    assert scores == pytest.approx({key: history(work)["val"][-1][key] for key in scores})

    cli.main(
        ["predict", str(config), str(work / "best.pth"), str(data / "val"), "--out", str(tmp_path / "out")]
    )
    results = json.loads((tmp_path / "out/results.json").read_text())
    chances = [
        c["score"] for r in results for c in r["classes"] if c["name"] == Path(r["file_name"]).parent.name
    ]
    assert -torch.tensor(chances).log().mean().item() == pytest.approx(scores["accuracy/nll"], abs=1e-4)


def test_resuming_repeats_the_run(run, tmp_path):
    config, work, whole = run
    resumed = train(config, tmp_path, "--resume", work / "iter_2.pth")
    assert_same_run(resumed, whole)
    torch.testing.assert_close(resumed["ema_state_dict"], whole["ema_state_dict"], rtol=0, atol=0)


def test_a_resumed_run_validates_with_the_normalisation_that_it_began_with(run, tmp_path):
    config, work, _ = run
    usual = dict(model__data_preprocessor__mean=[0, 0, 0], model__data_preprocessor__std=[9, 9, 9])
    train(config, tmp_path, "--resume", work / "iter_2.pth", **usual)
    assert history(tmp_path)["val"] == history(work)["val"]


def test_a_classifier_goes_on_into_upernet_with_its_normalisation(run, tmp_path):
    _, work, checkpoint = run
    config = load_config(segmentation_config(tmp_path))
    config.model.backbone = tiny_backbone("vit", image_size=48, frozen_stages=1)
    config.model.neck = dict(type="densevit.Pyramid", in_channels=[16] * 4, in_stride=8)
    config.model.decode_head.in_channels, config.model.auxiliary_head.in_channels = [16] * 4, 16
    write_config(config, tmp_path / "dense.py")
    dense = train(
        tmp_path / "dense.py", tmp_path / "dense", "--pretrained", work / "best.pth", train_cfg__max_iters=1
    )
    frozen, trained = (f"backbone.blocks.{index}.mlp.branch.fc1.weight" for index in (0, 3))
    assert torch.equal(dense["state_dict"][frozen], checkpoint["state_dict"][frozen])
    assert 0 < (dense["state_dict"][trained] - checkpoint["state_dict"][trained]).abs().max() < 0.002
    assert dense["meta"]["normalisation"] == HALF


def test_another_number_of_classes_is_refused_before_training(run, tmp_path):
    with pytest.raises(SystemExit, match="num_classes=1000"):
        train(run[0], tmp_path, model__num_classes=1000)


@pytest.mark.parametrize("folder", [".", "train"], ids=["split", "one piece"])
def test_init_adapts_to_class_folders(folder, data, tmp_path):
    path = tmp_path / "own.py"
    cli.main(
        [
            "init",
            "deit_small_imagenet",
            "--backbone",
            "vit_tiny",
            "--data-root",
            str(data / folder),
            "--out",
            str(path),
        ]
    )
    config = load_config(path)
    assert config.model.num_classes == 3
    assert config.model.backbone.init_cfg.checkpoint == "imagenet"
    assert config.model.data_preprocessor.mean == HALF["mean"]
    assert config.val_dataloader.dataset.metainfo.classes == list(CLASSES)
    assert ("holdout" in config.source) == (folder == "train")
    cli.main(["check", str(path), "--out", str(tmp_path)])
    assert (tmp_path / "samples.png").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_every_family_learns(family, tmp_path):
    data = write_patterns(tmp_path / "data", train=64, val=20)
    config = classifier_config(
        tmp_path / "c.py", data, tiny_backbone(family), epochs=6, batch=16, augment=False
    )
    train(config, tmp_path)
    assert history(tmp_path)["val"][-1]["accuracy/top1"] >= 95


@pytest.mark.slow
def test_a_student_learns_from_a_teacher_alone(tmp_path):
    """The student's training images lie in the wrong folders, so only the teacher can give it the classes."""
    data, backbone = write_patterns(tmp_path / "data", train=64, val=20), tiny_backbone("alternet")
    recipe = dict(epochs=6, batch=16, augment=False)
    train(classifier_config(tmp_path / "teacher.py", data, backbone, **recipe), tmp_path / "teacher")
    wrong = shutil.copytree(data, tmp_path / "wrong", ignore=shutil.ignore_patterns("train"))
    for name, other in zip(CLASSES, (*CLASSES[1:], CLASSES[0]), strict=True):
        shutil.copytree(data / "train" / name, wrong / "train" / other)

    teacher = dict(
        teacher=dict(type="densevit.Classifier", backbone=backbone),
        weights=str(tmp_path / "teacher/best.pth"),
    )
    for kind, token in (("hard", True), ("soft", False)):
        student, distillation = (
            tiny_backbone("deit", distillation_token=token),
            dict(teacher, kind=kind, alpha=1.0),
        )
        train(
            classifier_config(tmp_path / f"{kind}.py", wrong, student, distillation=distillation, **recipe),
            tmp_path / kind,
        )
        assert history(tmp_path / kind)["val"][-1]["accuracy/top1"] >= 95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "weights", "right"),
    [
        ("vit_base_imagenet", "hf:google/vit-base-patch16-224", 172),
        ("swin_tiny_imagenet", "hf:timm/swin_tiny_patch4_window7_224.ms_in1k", 187),
        ("swin_tiny_imagenet", "hf:microsoft/swin-tiny-patch4-window7-224", 187),
        ("resnet50_imagenet", "hf:timm/resnet50.a1_in1k", 189),
    ],
)
def test_published_weights_score_as_in_their_own_libraries(config, weights, right, shared, tmp_path):
    scores = score(
        config, tmp_path, weights, "--data-root", shared / "data/imagenet", test_dataloader__batch_size=8
    )
    assert abs(scores["accuracy/top1"] * 2 - right) <= 2
