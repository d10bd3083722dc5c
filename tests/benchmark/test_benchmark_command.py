import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_classifiers
import tiny_runs
import torch
from PIL import Image
from untrained import save_untrained

from densevit import cli
from densevit.benchmark.entries import open_entry
from densevit.benchmark.models import output_error, random_model
from densevit.benchmark.setting import Setting
from densevit.benchmark.steps import our_step, stock_step
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.configure.writing import write_config
from densevit.console import table
from densevit.data.scenes import CLASSES
from densevit.models.build import build_model
from densevit.tasks import task_of

SIZE = (64, 96)


@pytest.fixture(scope="module")
def upernet(tmp_path_factory):
    return tiny_runs.segmentation_config(tmp_path_factory.mktemp("upernet"))


@pytest.fixture(scope="module")
def stock(upernet):
    """The same model with mmseg's own segmentor and heads."""
    config = load_config(upernet)
    for part in dicts_in(config.model):
        if "type" in part and part is not config.model.backbone:
            part["type"] = part["type"].removeprefix("densevit.")
    write_config(config, upernet.with_name("stock.py"))
    return upernet.with_name("stock.py")


def benchmark(out, *words):
    cli.main(["benchmark", *map(str, words), "--out", str(out), "--device", "cpu", "--repeats", "2"])
    return json.loads((out / "benchmark.json").read_text())


def test_a_config_beside_its_peer(upernet, stock, tmp_path):
    """In a process of its own: torch's profiler remarks on memory that earlier tests left behind."""
    words = [
        upernet,
        "--against",
        stock,
        "--size",
        *SIZE,
        "--out",
        tmp_path,
        "--device",
        "cpu",
        "--repeats",
        2,
    ]
    command = [sys.executable, "-m", "densevit", "benchmark", *map(str, words)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True)
    (result,) = json.loads((tmp_path / "benchmark.json").read_text())["configs"]
    parameters = sum(p.numel() for p in build_model(load_config(upernet)).parameters())
    for step in result["steps"].values():
        ours, peer = step["sides"]["ours"], step["sides"]["peer"]
        assert step["error"] < 1e-4
        assert ours["parameters"] == peer["parameters"] == parameters
        assert ours["synchronisations"] == 0 < peer["synchronisations"]
        assert ours["peak_memory"] > 4 * parameters and ours["time"]["repeats"] == 2
    training, prediction = (step["sides"]["peer"]["macs"] for step in result["steps"].values())
    assert 2 * 2.5 < training / prediction < 2 * 3.5  # two images, forward and backward
    assert printed.stdout.startswith((tmp_path / "benchmark.md").read_text())
    assert printed.stderr.splitlines() == ["[1/1] tiny: training", "[1/1] tiny: prediction"]


def test_several_configs_with_their_scores(upernet, tmp_path):
    data = tiny_classifiers.write_patterns(tmp_path / "patterns", train=1, val=2)
    backbone = tiny_classifiers.tiny_backbone("vit")
    classifier = tiny_classifiers.classifier_config(tmp_path / "$a|b$.py", data, backbone)
    weights = [
        save_untrained(load_config(upernet), tmp_path / "a.pth", classes=list(CLASSES)),
        save_untrained(load_config(classifier), tmp_path / "b.pth", classes=list(tiny_classifiers.CLASSES)),
    ]
    results = benchmark(tmp_path, upernet, classifier, "--weights", *weights)["configs"]
    assert results[0]["scores"] == {"mIoU": tiny_runs.score(upernet, tmp_path / "test", weights[0])["mIoU"]}
    assert list(results[1]["scores"]) == ["top-1"]
    assert [result["steps"]["training"]["size"] for result in results] == [[48, 48], [32, 32]]
    assert Image.open(tmp_path / "benchmark.png").width > 1000


def test_a_backbones_name_and_a_models_file(upernet, hub, tmp_path):
    tiny_runs.train(upernet, tmp_path / "run", train_cfg__max_iters=1)
    file = tmp_path / "run" / "iter_1.pth"
    backbone, model = benchmark(tmp_path, "pvtv2_b0", file, "--size", 32, 32)["configs"]
    counts = [result["steps"]["training"]["sides"]["ours"]["parameters"] for result in (backbone, model)]
    assert counts == [3_666_760, sum(p.numel() for p in build_model(load_config(upernet)).parameters())]
    assert not (hub.requests or backbone["scores"] or model["scores"])
    [scored] = benchmark(tmp_path, file, "--data-root", upernet.with_name("data"), "--only", "prediction")[
        "configs"
    ]
    assert scored["scores"] == {"mIoU": tiny_runs.score(upernet, tmp_path / "test", file)["mIoU"]}
    assert "published" not in scored


def test_a_models_file_opens_without_the_hosts_noise(recwarn, capsys):
    open_entry(str(Path(__file__).parents[1] / "checkpoints" / "format_1.pth"))
    assert capsys.readouterr().out.startswith("Loaded ")
    assert not recwarn


def test_a_random_detector_has_detections_to_process(tmp_path):
    config = load_config(tiny_runs.mask_rcnn_config(tmp_path))
    config.model.roi_head.bbox_head.num_classes = config.model.roi_head.mask_head.num_classes = 80
    batch = task_of(config).random_batch(config, 1, SIZE, labelled=False)
    (sample,) = our_step(
        random_model(config, SIZE), config, batch, Setting(torch.device("cpu")), False
    ).work()
    assert len(sample.pred_instances.masks) > 0


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_both_sides_get_the_precision_and_repeat_the_same_work(upernet, stock, precision):
    for path, make in ((upernet, our_step), (stock, stock_step)):
        config = load_config(path)
        model, seen = random_model(config, SIZE), []
        before = [parameter.clone() for parameter in model.parameters()]
        model.decode_head.conv_seg.register_forward_hook(
            lambda _, inputs, out, seen=seen: seen.append(out.dtype)
        )
        batch = task_of(config).random_batch(config, 2, SIZE, labelled=True)
        side = make(model, config, batch, Setting(torch.device("cpu"), precision), True)
        side.work()
        assert seen == [dict(fp32=torch.float32, bf16=torch.bfloat16)[precision]]
        assert all(map(torch.equal, before, model.parameters()))
        assert any(state["exp_avg"].any() for state in side.optimizer.state.values())


def test_another_function_is_told_apart(upernet):
    config, other = load_config(upernet), load_config(upernet, {"model.decode_head.align_corners": True})
    assert output_error(random_model(config, SIZE), random_model(config, SIZE), config, SIZE) == 0
    assert output_error(random_model(config, SIZE), random_model(other, SIZE), config, SIZE) > 1e-3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--against", "detr_r50_coco"], "same task"),
        (["--weights", "a.pth", "b.pth"], "one file for each"),
        (["--data-root", "."], "No trained weights are published"),
        (["--against", "mmseg::_base_/models/upernet_r50.py"], "whole config"),
    ],
)
def test_mistakes_are_named_before_any_timing(upernet, tmp_path, words, message):
    with pytest.raises(SystemExit, match=message):
        benchmark(tmp_path / "out", upernet, *words)
    assert not (tmp_path / "out").exists()


def test_a_batch_that_the_peer_cannot_take_is_named(upernet, stock, tmp_path):
    with pytest.raises(SystemExit, match=r"more than 1 value per channel.*--batch-size"):
        benchmark(tmp_path, upernet, "--against", stock, "--batch-size", 1)


def test_names_stay_inside_their_cells():
    assert table([["name"], ["a|b\n<i>"]]).splitlines()[2] == r"| a\|b\n\<i> |"
