"""The package's functions, as a notebook uses them."""

import inspect
import multiprocessing
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine import DefaultScope, MessageHub, MMLogger
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.visualization import Visualizer
from PIL import Image
from tiny_runs import segmentation_config

import densevit
from densevit.cli import build_parser
from densevit.cli._options import arguments
from densevit.data.scenes import CLASSES
from densevit.tasks.detection import Mask

FIRST_FORMAT = Path(__file__).parent / "checkpoints" / "format_1.pth"
SHORT = {"train_cfg.max_iters": 2, "train_cfg.val_interval": 1}


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return segmentation_config(tmp_path_factory.mktemp("api"))


def process_state():
    registers = [list(kind._instance_dict) for kind in (MMLogger, DefaultScope, MessageHub, Visualizer)]
    seeds = [random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()]
    switches = [torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()]
    return registers, seeds, switches, multiprocessing.get_start_method(allow_none=True)


def test_from_a_folder_to_scores(config, tmp_path):
    own = densevit.init(config, tmp_path / "own.py", data_root=config.with_name("data"))
    summary = densevit.check(own, tmp_path / "check")
    assert summary.classes == CLASSES and summary.samples.is_file()
    assert summary.splits["val"]["images"] == 3
    masks = np.array([Image.open(path) for path in config.parent.glob("data/annotations/training/*")])
    assert list(summary.splits["train"]["counts"].values()) == np.bincount(masks.ravel())[1:].tolist()

    run = densevit.train(own, work_dir=tmp_path, cfg_options=SHORT)
    assert (run.checkpoint, run.last_checkpoint) == (tmp_path / "best.pth", tmp_path / "iter_2.pth")
    assert densevit.test(run, work_dir=tmp_path)["mIoU"] == run.scores["mIoU"]
    assert densevit.Predictor(run).classes == CLASSES


def test_runs_in_a_thread_leave_the_process_as_it_was(config, tmp_path):
    def run(name):
        options = dict(SHORT, randomness=dict(seed=None, deterministic=True), val_dataloader=None)
        with torch.no_grad():
            return densevit.train(config, work_dir=tmp_path / name, cfg_options=options)

    before = process_state()
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(run, "ab"))
    assert process_state() == before
    assert [(run.checkpoint.name, run.scores) for run in runs] == [("iter_2.pth", {})] * 2
    assert len({torch.load(run.checkpoint)["meta"]["seed"] for run in runs}) == 2


def test_init_and_check_print_plain_lines_and_leave_the_process_as_it_was(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("densevit.console.SECONDS_BETWEEN_LINES", 0)
    config, before = segmentation_config(tmp_path), process_state()
    densevit.check(densevit.init(config, tmp_path / "own.py", data_root=tmp_path / "data"), tmp_path)
    assert process_state() == before
    assert "Reading images" in {line[:14] for line in capsys.readouterr().out.splitlines()}


def test_an_interrupt_saves_and_raises(config, tmp_path):
    class Interrupt(Hook):
        def before_train_iter(self, *unused, **named):
            signal.raise_signal(signal.SIGINT)

    HOOKS.register_module("Interrupt", force=True, module=Interrupt)
    with pytest.raises(KeyboardInterrupt):
        densevit.train(config, work_dir=tmp_path, cfg_options=dict(custom_hooks=[dict(type="Interrupt")]))
    assert [path.name for path in tmp_path.glob("*.pth")] == ["interim_iter_1.pth"]


def test_a_mistake_is_an_exception(tmp_path):
    with pytest.raises(densevit.UserError, match="holds no weights"):
        densevit.test("demo")
    with pytest.raises(densevit.UserError, match="no weights file"):
        densevit.Predictor(tmp_path / "best.pth")


@pytest.mark.parametrize("command", ["init", "check", "train", "test", "export"])
def test_a_function_has_its_commands_arguments_and_defaults(command):
    parsed = arguments(build_parser().parse_args([command, "C", *["--out", "F"] * (command == "init")]))
    parameters = inspect.signature(getattr(densevit, command)).parameters
    assert parsed.keys() == parameters.keys()
    for name, parameter in parameters.items():
        assert parameter.default is parameter.empty or (parameter.default or None) == (parsed[name] or None)


def test_the_names_show_without_torch():
    code = "import densevit, sys; print(*dir(densevit), 'torch' in sys.modules)"
    *names, has_torch = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"init", "check", "train", "test", "export", "Predictor"} <= set(names) and has_torch == "False"
    assert all(getattr(densevit, name) for name in names)


def test_a_predictor_takes_a_folder_and_is_quiet(config, capfd, monkeypatch):
    monkeypatch.setattr("densevit.console.SECONDS_BETWEEN_LINES", 0)
    folder = config.with_name("data") / "images" / "validation"
    predictor = densevit.Predictor(FIRST_FORMAT, window=32)
    results = predictor(folder)
    assert capfd.readouterr() == ("", "")
    assert [result.path for result in results] == sorted(folder.iterdir())
    assert np.array_equal(results[1], predictor(results[1].path))
    assert results[1].draw() == results[1].draw(results[1].path)


def test_detections_index_like_arrays():
    masks = [Mask((9, 9), n, 0, 1, 1, np.ones((1, 1), bool)) for n in range(3)]
    boxes = np.arange(12.0).reshape(3, 4)
    found = densevit.Detections(
        ("cat", "dog"), (), np.array([1, 0, 1]), np.array([0.9, 0.5, 0.2]), boxes, masks
    )
    keys = [
        (-1, [2]),
        (slice(2), [0, 1]),
        ([2, 0], [2, 0]),
        (found.scores < 0.6, [1, 2]),
        ("dog", [0, 2]),
        ([], []),
    ]
    for key, expected in keys:
        assert [mask.left for mask in found[key].masks] == expected
        assert np.array_equal(found[key].boxes, boxes[expected])
    assert [one.names for one in found] == [["dog"], ["cat"], ["dog"]]
    for key in (3, found.names == "dog", [True, False]):
        with pytest.raises(IndexError):
            found[key]
    with pytest.raises(densevit.UserError, match="Did you mean dog"):
        found["dogs"]


def test_a_segmentation_indexes_like_its_labels():
    labels = np.array([[0, 1, 1], [2, 1, 0]], np.uint8)
    result = densevit.Segmentation(("a", "b", "c"), (), labels)
    assert np.array_equal(result["b"], labels == 1) and np.array_equal(result, labels)
    assert result[1, 0] == 2 and result[:1, 1:].areas == {1: 2}
