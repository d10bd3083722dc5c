"""`densevit train segmentation|detection`, `--minutes`, and tiles."""

import json
import shlex
import shutil
import time
from copy import deepcopy
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from labelled import bands, write_pairs
from mmdet.structures import DetDataSample
from scipy import ndimage
from tiny_light import options
from tiny_runs import assert_same_run, history, newest, segmentation_config, train, write_rectangles

import densevit
from densevit import cli
from densevit.adapt import framing
from densevit.configure.loading import load_config
from densevit.data.scenes import write_scenes
from densevit.engine.evaluation import Evaluation
from densevit.engine.training import pacing
from densevit.engine.training.head_start import HeadStart
from densevit.errors import UserError
from densevit.tasks.detection.detections import Detections, Mask
from densevit.tasks.detection.tiles import detect_in_tiles


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """For pacing, each step and each validation batch takes 2 seconds, and saving none."""
    ticks = count(time.monotonic(), 2)
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: next(ticks)))


def write_data(task, root, **counts):
    return (
        write_rectangles(root, **counts)
        if task == "detection"
        else write_scenes(root, size=(64, 56), **counts)
    )


def run(task, data, work, **flags):
    settings = dict(data_root=data, work_dir=work, device="cpu", precision="fp32", cfg_options=options(task))
    return densevit.train(task, **settings | flags)


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_a_folder_gives_a_model_its_scores_and_a_report(task, tmp_path, capsys):
    data, work = write_data(task, tmp_path / "data", train=8, val=3), tmp_path / "work"
    result = run(task, data, work, size=64, epochs=2)
    printed = capsys.readouterr().out
    assert "The 4 steps will take about" in printed
    assert printed.count("train: 8 images") == 1
    assert (work / "check" / "samples.png").is_file()
    assert "the val split: 3 images" in (work / "report.html").read_text()
    assert ("coco/segm_mAP" if task == "detection" else "mIoU") in result.scores
    assert json.loads((work / "metrics.json").read_text()) == result.scores
    tested = densevit.test(result, work_dir=tmp_path / "test", device="cpu")
    assert {name: tested[name] for name in result.scores} == pytest.approx(result.scores)


@pytest.mark.gpu
@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_a_timed_run_on_a_gpu(task, tmp_path):
    data = write_data(task, tmp_path / "data", train=8, val=3)
    result = run(
        task, data, tmp_path / "work", size=64, minutes=0.6, device="cuda", precision="auto", eager=True
    )
    assert {row.get("skipped", 0) for row in history(tmp_path / "work")["train"]} == {0}
    assert "head_start" not in load_config(tmp_path / "work" / "last_config.py")
    assert (tmp_path / "work" / "report.html").is_file() and result.scores


def test_a_question_repeats_the_train_command(tmp_path):
    for folder, values in (("1st_manual", [0, 1]), ("2nd_manual", [0, 1, 1])):
        write_pairs(tmp_path, bands(values), "images", folder, count=5)
    with pytest.raises(
        UserError, match=r"densevit train segmentation --data-root .* --labels .*--minutes 0.5"
    ):
        run("segmentation", tmp_path, tmp_path / "work", minutes=0.5)

    given = ["train", "segmentation", "--data-root", str(tmp_path), "--work-dir", str(tmp_path / "work")]
    given += ["--amp", "--eager", "--resume", "--auto-scale-lr", "--cfg-options", "head_start=2"]
    with pytest.raises(SystemExit, match="Run the command") as stop:
        cli.main(given)
    offered = shlex.split(str(stop.value).splitlines()[-1])[1:]
    before, after = (vars(cli.build_parser().parse_args(words)) for words in (given, offered))
    assert {key for key in before if before[key] != after[key]} == {"images", "labels", "parser"}


def test_minutes_set_the_length_and_the_run_is_an_ordinary_one(tmp_path):
    config, work = segmentation_config(tmp_path), tmp_path / "work"
    timed = train(config, work, "--minutes", "1")
    steps = timed["meta"]["iter"]
    assert 12 <= steps <= 20  # 60 s, less a margin of 7, the 14 of timing, and a validation
    assert history(work)["train"][-1]["lr"] == pytest.approx(0)
    # Timing leaves no trace in weights, statistics, samples or random numbers.
    assert_same_run(timed, train(work / "last_config.py", tmp_path / "again"))


def test_a_timed_run_resumes_exactly(tmp_path, monkeypatch):
    from densevit.engine.training import saving

    data, work, copy = (
        write_rectangles(tmp_path / "data", train=8, val=2),
        tmp_path / "work",
        tmp_path / "copy",
    )
    after_step = saving.Saver.after_step

    def interrupt(saver, needed):
        after_step(saver, needed or saver.state.iter == 7)
        if saver.state.iter == 7:
            shutil.copytree(work, copy)

    monkeypatch.setattr(saving.Saver, "after_step", interrupt)
    run("detection", data, work, size=64, minutes=2)
    with pytest.raises(UserError, match="began with --minutes 2,"):
        run("detection", data, copy, resume=True, minutes=3)
    run("detection", None, copy, resume=True, cfg_options=None)
    assert_same_run(newest(work), newest(copy))


def test_the_head_start_trains_the_new_layers_alone_and_follows_from_the_seed(tmp_path, monkeypatch):
    data, moved = write_rectangles(tmp_path / "data", train=4, val=1), set()
    run_it = HeadStart.run

    def watched(self, *arguments):
        before = deepcopy(self.model.state_dict())
        run_it(self, *arguments)
        moved.update(k.split(".")[0] for k, v in self.model.state_dict().items() if not v.equal(before[k]))

    monkeypatch.setattr(HeadStart, "run", watched)
    first = run("detection", data, tmp_path / "work", size=64, epochs=3)
    assert moved == {"decoder", "head", "mask_head"}
    densevit.train(
        tmp_path / "work" / "last_config.py", work_dir=tmp_path / "again", device="cpu", precision="fp32"
    )
    assert_same_run(newest(first.checkpoint.parent), newest(tmp_path / "again"))


def test_a_long_validation_is_thinned():
    config = load_config("segmentation")
    budget = pacing.Budget(10, pacing.time.monotonic())
    pacing.Pace(step=0.5, validation=900, saving=1).fit(config, budget, 1000)
    every, schedule = config.time_limit.val_every, config.train_cfg
    validations = -(-schedule.max_iters // schedule.val_interval)
    assert 570 < schedule.max_iters * 0.5 + validations * (900 / every + 1) < 600
    assert every == 10


def test_a_few_slow_validation_images_are_thinned_too():
    config = load_config("segmentation")
    pacing.Pace(step=1, validation=7 * 14, saving=1).fit(config, pacing.Budget(2, pacing.time.monotonic()), 7)
    scored = len(range(0, 7, config.time_limit.val_every))
    assert scored == 3
    assert 100 < config.train_cfg.max_iters + scored * 14 < 120


def test_timing_gives_up_on_a_slow_validation(tmp_path, monkeypatch):
    scored, score = [], Evaluation._score
    monkeypatch.setattr(Evaluation, "_score", lambda self, n, data: scored.append(n) or score(self, n, data))
    data = write_data("segmentation", tmp_path / "data", train=4, val=4)
    run("segmentation", data, tmp_path / "work", size=64, epochs=1)
    assert scored == [0, 1, 0, 1, 2, 3]  # two batches use up the 3 seconds of patience
    assert "the val split: 4 images" in (tmp_path / "work" / "report.html").read_text()


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("segmentation", {}, "needs --data-root"),
        ("segmentation", dict(minutes=0), "above 0"),
        ("segmentation", dict(minutes=float("nan")), "above 0"),
        ("detection", dict(minutes=1, epochs=1), "one of them"),
        ("demo", dict(size=64), "--size is for `densevit init"),
    ],
)
def test_mistakes(config, flags, message):
    with pytest.raises(UserError, match=message):
        densevit.train(config, **flags)


def test_tiles_find_each_object_once_in_the_original_s_pixels():
    def blobs(inputs, sample):
        """A detector of what is not zero, which misses what has been shrunk."""
        labels, masks = ndimage.label(inputs[0, 0] == 1)[0], []
        for down, across in ndimage.find_objects(labels) if sample.scale_factor == (1, 1) else ():
            inside = labels[down, across] > 0
            masks.append(Mask(sample.ori_shape, across.start, down.start, *inside.shape[::-1], inside))
        boxes = np.float32([(m.left, m.top, m.left + m.width, m.top + m.height) for m in masks]).reshape(
            -1, 4
        )
        return Detections((), (), np.zeros(len(masks), int), np.ones(len(masks), np.float32), boxes, masks)

    image, corners = torch.zeros(1, 3, 160, 224), [(3, 3), (58, 44), (120, 90), (200, 140)]
    for x, y in corners:
        image[..., y : y + 10, x : x + 12] = 1
    sample = DetDataSample(metainfo=dict(img_shape=(150, 220), ori_shape=(300, 440), tiles=(64, 16)))
    found = detect_in_tiles(lambda inputs, samples: [blobs(inputs, *samples)], image, sample)
    assert sorted(found.boxes.tolist()) == [[2 * x, 2 * y, 2 * x + 24, 2 * y + 20] for x, y in corners]
    assert [np.asarray(mask).sum() for mask in found.masks] == [480] * 4


@pytest.mark.parametrize("task", ["segmentation", "detection"])
def test_large_images_are_trained_tested_and_predicted_in_tiles(task, tmp_path, monkeypatch):
    monkeypatch.setattr(framing, "LARGE", 48)
    monkeypatch.setattr("densevit.adapt.pipelines.LARGEST_TILE", 48)
    data, sizes = write_data(task, tmp_path / "data", train=4, val=1), set()
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, given: sizes.add(given[0].shape[2:]) if type(module).__name__ == "DINOv2" else None
    )
    with hook:
        result = run(task, data, tmp_path / "work", epochs=1)
        densevit.Predictor(result, device="cpu")(np.zeros((70, 100, 3), np.uint8))
    assert sizes == {(48, 48)}
    assert load_config(tmp_path / "work" / "last_config.py").test_pipeline[1].scale_factor == 1
