import pytest
import torch
from tiny_runs import history, names_in, newest, score, train

from densevit.configure.loading import load_config
from densevit.configure.overrides import datasets_in, dicts_in, set_data_root, set_pretrained
from densevit.engine.acceleration import workload
from densevit.engine.hardware.device import choose_device, choose_precision
from densevit.errors import UserError
from densevit.ops import backend


def test_test_repeats_the_validation_score_at_any_backend(upernet, finished, tmp_path, capsys):
    (validated,) = history(finished)["val"]
    scores = score(upernet, tmp_path, finished / "best.pth", "--confusion-matrix", "--backend", "plain")
    assert scores | {"step": 4} == validated
    assert "balloon" in capsys.readouterr().out
    assert (tmp_path / "confusion.png").is_file() and not backend.is_plain()


def test_tta_runs_every_view(upernet, finished, tmp_path):
    views = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: views.append(inputs[0].shape) if type(module).__name__ == "MPViT" else None
    )
    with hook:
        scores = score(upernet, tmp_path, finished / "best.pth", "--tta", test_dataloader__dataset__indices=1)
    assert (len(views), len(set(views))) == (12, 6) and 0 < scores["aAcc"] <= 100


def test_tta_is_refused_for_masks(mask_rcnn, tmp_path):
    with pytest.raises(SystemExit, match="not masks"):
        score(mask_rcnn, tmp_path, "unread.pth", "--tta")


def test_weights_for_other_classes_are_not_scored(upernet, finished, tmp_path):
    checkpoint = newest(finished)
    described = checkpoint["meta"]["dataset_meta"]
    classes = described["classes"] = list(described["classes"])
    classes[0] = " Sky"
    torch.save(checkpoint, tmp_path / "respelt.pth")
    assert "mIoU" in score(upernet, tmp_path, tmp_path / "respelt.pth")
    classes[3:5] = classes[4:2:-1]
    torch.save(checkpoint, tmp_path / "swapped.pth")
    message = "label 3 is 'tree' in the weights and 'house' in the data"
    with pytest.raises(SystemExit, match=message):
        score(upernet, tmp_path, tmp_path / "swapped.pth")
    with pytest.raises(SystemExit, match=message):
        train(upernet, tmp_path, "--resume", tmp_path / "swapped.pth")


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        (["--data-root", "no such folder"], {}, "is not a folder"),
        ([], {"model.backbone.depht": 3}, "Could not build the config's model.*depht"),
        ([], {"optim_wrapper.optimizer.type": "Adamw"}, "Did you mean AdamW"),
        ([], {"train_cfg.max_epochs": 3}, "length is train_cfg.max_iters"),
        ([], {"train_dataloader.batch_size": 0}, "batch_size"),
        ([], {"train_cfg.val_interval": 0}, "val_interval"),
        ([], {"param_scheduler.0.end": 0}, "Could not build the config's param_scheduler"),
        ([], {"default_hooks.checkpoint.save_best": "mIOU", "train_cfg.max_iters": 1}, "Did you mean mIoU"),
    ],
)
def test_a_mistake_ends_in_one_message(upernet, tmp_path, flags, options, message):
    with pytest.raises(SystemExit, match=message):
        train(upernet, tmp_path, *flags, **options)


def test_a_workers_error_comes_without_its_traceback(upernet, tmp_path, monkeypatch):
    def unreadable(self, results):
        raise UserError("a.jpg is cut off.")

    monkeypatch.setattr("densevit.data.transforms.LoadImage.transform", unreadable)
    with pytest.raises(SystemExit, match=r"^error: a\.jpg is cut off\.$"):
        train(upernet, tmp_path, train_dataloader__num_workers=1)
    assert names_in(tmp_path) == []


def test_compile_flags_reach_the_compiler(upernet, mask_rcnn, finished, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(workload, "compile_model", lambda model, *options: calls.append(options[:2]))
    train(upernet, tmp_path, "--compile", train_cfg__max_iters=1)
    score(upernet, tmp_path, finished / "best.pth", "--compile", "blocks")
    assert calls == [(False, True), (True, False)]  # varying sizes, training
    train(upernet, tmp_path, "--eager", train_cfg__max_iters=1)
    assert len(calls) == 2
    with pytest.raises(SystemExit, match="Drop it, or the other flag"):
        train(upernet, tmp_path, "--eager", "--compile")
    with pytest.raises(SystemExit, match="inputs of one size"):
        train(mask_rcnn, tmp_path, "--compile", "graphs")


@pytest.mark.parametrize(
    ("name", "training", "has_bf16", "expected"),
    [
        ("auto", True, True, "bf16"),
        ("auto", True, False, "fp32"),
        ("auto", False, True, "fp32"),
        ("mixed", True, False, "fp16"),
    ],
)
def test_precision_on_a_gpu(monkeypatch, name, training, has_bf16, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert choose_precision(name, torch.device("cuda"), training) == expected


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "mps"])
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(UserError, match=name):
        choose_device(name)


def test_data_root_reaches_wrapped_data_sets_and_evaluators(tmp_path):
    config = load_config("mmdet::mask_rcnn/mask-rcnn_r50_fpn_ms-poly-3x_coco.py")
    set_data_root(config, tmp_path)
    assert config.train_dataloader.dataset.type == "RepeatDataset"
    for split in ("train", "val", "test"):
        assert [dataset["data_root"] for dataset in datasets_in(config[f"{split}_dataloader"])] == [
            str(tmp_path)
        ]
    expected = str(tmp_path / "annotations/instances_val2017.json")
    assert config.val_evaluator.ann_file == config.test_evaluator.ann_file == expected


@pytest.mark.parametrize(
    "name", ["mpvit_upernet_ade20k", "mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py"]
)
def test_pretrained_none_leaves_nothing_to_download(name):
    config = load_config(name, {"load_from": "other.pth"})
    set_pretrained(config, "none")
    assert config.load_from is None
    assert not any(part.get("pretrained") or part.get("checkpoint") for part in dicts_in(config.model))


def test_pretrained_imagenet_takes_the_place_of_a_whole_model():
    config = load_config("detr_r50_coco", {"load_from": "other.pth", "model.backbone.init_cfg": None})
    set_pretrained(config, "imagenet")
    assert (config.load_from, config.model.backbone.init_cfg.checkpoint) == (None, "imagenet")
