"""A model's file needs nothing beside it, and cannot act."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine import Config

import densevit
from densevit.analysis.loading import load_subject
from densevit.checkpoints.statements import stored_config
from densevit.cli import main
from densevit.configure.loading import load_config, shipped_configs
from densevit.configure.writing import config_text
from densevit.data.palette import make_palette
from densevit.data.scenes import CLASSES
from densevit.errors import UserError
from densevit.models.build import build_model
from densevit.trained.vetting import vetted_config


def parsed(text):
    return stored_config(dict(meta=dict(cfg=text)))


def test_the_commands_take_the_file_alone(model, scenes):
    Path("own.py").write_text(torch.load(model)["meta"]["cfg"])
    main(["test", "own.py", "--data-root", str(scenes), str(model), "--work-dir", "two"])
    main(["test", str(model), "--data-root", str(scenes)])
    expected = json.loads(Path("two/metrics.json").read_text())
    assert expected["aAcc"] > 70
    assert json.loads(Path("work_dirs/checkpoints/metrics.json").read_text()) == expected
    assert load_subject(str(model), scenes).score(densevit.Predictor(model).model) == expected["mIoU"]

    main(["predict", str(model), str(scenes / "images" / "validation")])
    main(["predict", "own.py", str(model), str(scenes / "images" / "validation"), "--out", "two"])
    assert Path("work_dirs/predictions/results.json").read_text() == Path("two/results.json").read_text()


def test_the_data_is_found_from_another_folder(edited, scenes, monkeypatch):
    Path("work/run").mkdir(parents=True)
    Path("data").symlink_to(scenes)
    options = {"work_dir": "work/run", "test_dataloader.dataset.data_root": "data"}
    edited(options).rename("work/run/best.pth")
    monkeypatch.chdir("work/run")
    assert densevit.test("best.pth")["aAcc"] > 70


def test_an_option_changes_the_files_test_pipeline(edited):
    steps = [dict(type="densevit.LoadImage"), dict(type="Resize", scale=(64, 64)), dict(type="PackSegInputs")]
    file = edited({"test_dataloader.dataset.pipeline": steps})
    predictor = densevit.Predictor(file, cfg_options={"test_pipeline.1.scale": (96, 96)})
    assert predictor.dataset.pipeline[1].scale == (96, 96)


def test_the_file_alone_exports(model):
    result = densevit.export(model, size=(56, 64))
    assert (result.path, result.outputs) == (Path("format_1.onnx"), ["labels", "logits"])
    assert json.dumps(CLASSES).encode() in result.path.read_bytes()


def test_a_checkpoint_of_mmseg_works_alone(scenes):
    options = {
        "model.backbone": dict(depth=18, base_channels=4, stem_channels=4),
        "model.decode_head": dict(in_channels=32, channels=8),
        "model.auxiliary_head": dict(in_channels=16, channels=8),
    }
    config = load_config("mmseg::fcn/fcn_r50-d8_4xb4-80k_ade20k-512x512.py", options)
    config.test_dataloader.dataset.pipeline[1]["scale"] = (96, 64)
    meta = dict(cfg=config.pretty_text, dataset_meta=dict(classes=[f"c{n}" for n in range(150)]))
    torch.save(dict(meta=meta, state_dict=build_model(config).state_dict()), "stock.pth")
    image = next(scenes.rglob("images/validation/*"))
    alone = densevit.Predictor("stock.pth")(image)
    assert alone.classes[0] == "c0"
    assert np.array_equal(alone, densevit.Predictor(config, "stock.pth")(image))


@pytest.mark.parametrize("name", ["mpvit_maskrcnn_coco", "detr_r50_coco", "deit_small_distilled_imagenet"])
def test_shipped_models_pass_with_their_data(name):
    config = load_config(name)
    kept = vetted_config(parsed(config_text(config)), "a.pth", with_data=True)
    assert kept.test_dataloader == config.test_dataloader
    assert kept.model.data_preprocessor == config.model.data_preprocessor


@pytest.mark.parametrize("with_data", [False, True])
def test_class_names_and_split_lists_pass_whatever_they_are_called(with_data):
    names = ["pickle", "logo.yaml", "http://example.org/dog"]
    source = dict(format="yolo", images="*.jpg", labels="*.txt", names=names, lists=dict(test="split.yaml"))
    config = load_config("detection").to_dict()
    config["test_dataloader"]["dataset"].update(source=source, metainfo=dict(classes=names))
    kept = vetted_config(config, "a.pth", with_data).test_dataloader.dataset
    assert (kept.source, kept.metainfo.classes) == (source, names)


@pytest.mark.slow
def test_every_shipped_config_is_read_back_and_passes():
    for name in shipped_configs():
        config = load_config(name)
        assert parsed(config_text(config)) == config.to_dict()
        assert vetted_config(config.to_dict(), name, with_data=True).train_dataloader


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(VALUES)
def test_any_written_value_is_read_back(value):
    values = dict(model=dict(value=value), metainfo=dict(value=value))
    assert parsed(config_text(Config(values))) == values


@pytest.mark.parametrize(
    "text",
    [
        "open('ran', 'w')\nmodel = dict(type='DETR')",
        "model = dict(type=open('ran', 'w'))",
        "import pathlib\nmodel = dict(type='DETR')",
        'model = dict(type=f\'{open("ran", "w")}\')',
        "model = dict(a=[open('ran', 'w') for _ in (1,)])",
        "model = dict(a=model)",
        "model = 3",
        "model = dict(",
        "a0 = [1]\n" + "".join(f"a{n + 1} = [a{n}, a{n}]\n" for n in range(60)) + "model = dict(a=a60)",
    ],
    ids=range(9),
)
def test_text_that_is_not_plain_data_is_not_run(text, edited):
    with pytest.raises(UserError, match=r"holds no config as plain data.*Name the config"):
        densevit.Predictor(edited(lambda checkpoint: checkpoint["meta"].update(cfg=text)))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"model.neck": dict(type="os.mkdir", path="ran")},
        {"model.neck": dict(type="mmengine.mkdir_or_exist", dir_name="ran")},
        {"model.neck": dict(type="planted")},
        {"model.neck": dict(type="FPN", _scope_="planted")},
        {"model.neck": dict(type="mmdet.KnowledgeDistillationSingleStageDetector", teacher_config="planted")},
        {"model.test_cfg.nms": dict(type="open('ran', 'w')")},
        {"default_scope": "planted"},
        {"test_dataloader.dataset.pipeline": [dict(type="RandomResize", resize_type="os.mkdir", path="ran")]},
        {"test_dataloader.dataset.ann_file": "labels.pkl"},
        {"test_dataloader.dataset.data_root": "file:///nowhere"},
        {"test_dataloader.dataset.metainfo.classes": "file:///nowhere"},
        {"test_evaluator": dict(_delete_=True, type="DumpResults", out_file_path="ran")},
    ],
    ids=range(12),
)
def test_a_config_that_could_act_is_refused(options, edited, scenes, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(UserError, match="If you trust the model, name its config"):
        densevit.test(edited(options), data_root=scenes)
    assert not Path("ran").exists()


def test_imports_hooks_downloads_and_output_paths_are_left_out(edited, scenes, monkeypatch):
    Path("planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(Path.cwd())
    options = {
        "custom_imports.imports": ["planted"],
        "custom_hooks": [dict(type="os.mkdir", path="ran")],
        "work_dir": "ran",
        "visualizer": dict(type="Visualizer", save_dir="ran", vis_backends=[dict(type="LocalVisBackend")]),
        "test_evaluator": dict(output_dir="ran", confusion_matrix="ran"),
        "model.backbone.init_cfg": dict(type="Pretrained", checkpoint="absent.pth"),
    }
    assert densevit.test(edited(options), data_root=scenes, work_dir="work")["aAcc"] > 70
    assert not Path("ran").exists()


def test_prediction_does_without_a_data_set_of_the_users_own(edited):
    file = edited({"test_dataloader.dataset.type": "MyDataset", "test_evaluator.type": "MyMetric"})
    assert densevit.Predictor(file).classes == CLASSES


def test_the_scores_say_when_training_began_by_distillation(edited, scenes):
    file = edited(lambda checkpoint: checkpoint["meta"].update(distilled_from="a teacher"))
    densevit.test(file, data_root=scenes, work_dir="work")
    assert json.loads(Path("work/metrics.json").read_text())["distilled_from"] == "a teacher"


@pytest.mark.parametrize("described", ["sky", dict(classes=7), dict(classes=CLASSES, category_ids=3)])
def test_malformed_classes_are_refused(edited, described):
    with pytest.raises(UserError, match=r"classes in the meta of .*edited\.pth are malformed"):
        densevit.Predictor(edited(lambda checkpoint: checkpoint["meta"].update(dataset_meta=described)))


@pytest.mark.parametrize(
    "palette", ["coco", [1] * 7, [(300, 0, 0)] * 7, [(3, 0)] * 7, [(1, 2, 3)]], ids=range(5)
)
def test_a_palette_that_cannot_be_drawn_with_is_replaced(edited, palette):
    file = edited(lambda checkpoint: checkpoint["meta"]["dataset_meta"].update(palette=palette))
    assert np.array_equal(densevit.Predictor(file).naming.palette, make_palette(7))


@pytest.mark.parametrize(
    "options",
    [
        {"model.decode_head.channels": 10**8},
        {"model.decode_head.num_classes": 10**10},
        {"model.backbone.arch.paths": (10**9, 1, 1, 1)},
        {"model.backbone.arch.depths": (10**9, 1, 1, 1)},
    ],
    ids=range(4),
)
def test_a_model_far_larger_than_its_tensors_is_not_built(edited, options):
    with pytest.raises(UserError, match=r"far larger model|at most 10,000 blocks"):
        densevit.Predictor(edited(options))


def test_sliding_without_a_window_is_refused(model):
    with pytest.raises(UserError, match=r"test_cfg\.crop_size"):
        densevit.Predictor(model, cfg_options={"model.test_cfg.mode": "slide"})(np.zeros((64, 64), np.uint8))
