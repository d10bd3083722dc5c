"""The hooks, schedules and visualiser back ends of mmengine, mmdet and mmseg, in our runs."""

import json
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from PIL import Image
from tiny_runs import history, names_in, newest
from untrained import save_untrained

import densevit
from densevit.configure.loading import load_config
from densevit.engine.session import session
from densevit.engine.training.history import with_portable_names
from densevit.errors import UserError
from densevit.models.segmentation.segmentor import EncoderDecoder


@HOOKS.register_module(force=True)
class Witness(Hook):
    """Notes the rate of each update, and the passes that came before each validation."""

    seen = None

    def before_train(self, runner):
        seen = Witness.seen = dict(rates=[], validations=[], passes=0, outputs=[])
        optimizer = runner.optim_wrapper.optimizer
        optimizer.register_step_pre_hook(lambda *_: seen["rates"].append(optimizer.param_groups[0]["lr"]))
        runner.model.data_preprocessor.register_forward_pre_hook(
            lambda _, inputs: seen.update(passes=seen["passes"] + inputs[1])
        )

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.seen["outputs"].append((outputs["loss"], runner.message_hub.get_scalar("train/lr").current()))

    def before_val(self, runner):
        self.seen["validations"].append(self.seen["passes"])


def train(config, work, options, **flags):
    return densevit.train(config, work_dir=work, device="cpu", cfg_options=options, **flags)


def score(config, weights, work, options):
    return densevit.test(config, weights, work_dir=work, device="cpu", cfg_options=options)


def stopping(**options):
    hook = dict(type="EarlyStoppingHook", monitor="mIoU", min_delta=1000, patience=2) | options
    return {"custom_hooks": [hook], "train_cfg.val_interval": 1, "train_cfg.max_iters": 5}


def test_early_stopping_gives_its_reason_and_outlasts_a_resume(upernet, tmp_path, capsys):
    train(upernet, tmp_path, stopping() | {"train_cfg.max_iters": 2})  # which uses up half of the patience
    capsys.readouterr()
    for _ in range(2):
        run = train(upernet, tmp_path, stopping(), resume=True)
        assert newest(tmp_path)["meta"]["iter"] == 3
        printed = capsys.readouterr().out
        assert "did not improve in the last 2 records" in printed
        assert "A hook ended the run after step 3 of 5" in printed
    train(upernet, tmp_path, stopping(patience=3), resume=True)
    assert newest(tmp_path)["meta"]["iter"] == 4
    profiled = dict(custom_hooks=[*stopping()["custom_hooks"], dict(type="ProfilerHook")])
    absent = {"train_dataloader.dataset.data_prefix.img_path": "absent"}
    assert score(upernet, run, tmp_path, profiled | absent)["mIoU"] == run.scores["mIoU"]


def test_early_stopping_on_an_absent_metric_warns(upernet, tmp_path, capsys):
    train(upernet, tmp_path, stopping(monitor="val/mIoU") | {"train_cfg.max_iters": 1})
    assert "do not include `monitor` (val/mIoU)" in capsys.readouterr().out


def test_the_check_of_the_loss_sees_the_step_that_fails(upernet, tmp_path, monkeypatch):
    factors, loss = iter([1, torch.nan]), EncoderDecoder.loss

    def spoilt(*arguments):
        factor = next(factors)
        return {name: factor * value for name, value in loss(*arguments).items()}

    monkeypatch.setattr(EncoderDecoder, "loss", spoilt)
    hooks = [dict(type="mmdet.CheckInvalidLossHook", interval=1), dict(type="Witness", priority="HIGH")]
    with pytest.raises(UserError, match="CheckInvalidLossHook stopped the run"):
        train(upernet, tmp_path, {"custom_hooks": hooks, "auto_scale_lr.base_batch_size": 2})
    assert [loss.isfinite().item() for loss, _ in Witness.seen["outputs"]] == [True, False]


@pytest.mark.parametrize("hook", ["CheckpointHook", "LoggerHook"])
def test_a_hook_that_would_rival_the_loop_is_refused(upernet, tmp_path, hook):
    with pytest.raises(UserError, match=f"the work of {hook} itself"):
        train(upernet, tmp_path, dict(custom_hooks=[dict(type=hook)]))


BY_ITERATIONS = dict(
    train_cfg=dict(type="IterBasedTrainLoop", max_iters=8, val_interval=4),
    param_scheduler=[
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=3),
        dict(type="PolyLR", by_epoch=False, begin=3),
    ],
)
BY_EPOCHS = dict(
    train_cfg=dict(type="EpochBasedTrainLoop", max_epochs=2),
    param_scheduler=[
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=5),
        dict(type="CosineAnnealingLR", T_max=2, convert_to_iter_based=True),
    ],
)


@pytest.mark.parametrize(("schedule", "counts"), [(BY_ITERATIONS, 2), (BY_EPOCHS, 3)], ids=["iter", "epoch"])
def test_a_stock_schedule_with_accumulation_is_as_in_a_stock_runner(upernet, tmp_path, schedule, counts):
    config = Config(load_config(upernet).to_dict() | schedule | dict(custom_hooks=[dict(type="Witness")]))
    config.pop("schedule_unit")
    config.optim_wrapper.accumulative_counts = counts
    config.train_dataloader.sampler.type = "DefaultSampler"
    config.default_hooks.checkpoint.interval = 2 * counts
    with session():
        values = config.to_dict() | dict(work_dir=str(tmp_path / "stock"))
        Runner.from_cfg(Config(values, format_python_code=False)).train()
    stock = Witness.seen
    train(config, tmp_path, {})
    for name in ("rates", "validations", "passes"):
        assert Witness.seen[name] == pytest.approx(stock[name])
    if schedule is BY_ITERATIONS:
        assert names_in(tmp_path) == ["best.pth", "iter_2.pth", "iter_4.pth"]
        train(config, tmp_path / "again", {}, resume=tmp_path / "iter_2.pth")
        assert Witness.seen["rates"] == pytest.approx(stock["rates"][2:])


def test_format_only_needs_no_masks(upernet, finished, tmp_path):
    def written(name, options):
        score(upernet, finished / "iter_4.pth", tmp_path, options | {"test_evaluator.output_dir": name})
        return {path.name: Image.open(path).tobytes() for path in Path(name).iterdir()}

    masks = "test_dataloader.dataset.data_prefix.seg_map_path"
    scored = written(str(tmp_path / "scored"), {})
    assert len(scored) == 3
    assert written(str(tmp_path / "alone"), {masks: "absent", "test_evaluator.format_only": True}) == scored
    images = dict(_delete_=True, img_path="images/validation")
    with pytest.raises(UserError, match="comes without a mask"):
        written(str(tmp_path / "refused"), {"test_dataloader.dataset.data_prefix": images})


def test_format_only_writes_every_image_of_another_folder(upernet, tmp_path):
    """Even copies of training images, which a score would leave out."""
    config = densevit.init(upernet, tmp_path / "new.py", data_root=upernet.parent / "data")
    images = shutil.copytree(upernet.parent / "data" / "images" / "training", tmp_path / "images")
    shutil.copy(next((upernet.parent / "data" / "images" / "validation").iterdir()), images / "new.jpg")
    options = {
        "test_evaluator": dict(format_only=True, output_dir=str(tmp_path / "masks")),
        "test_dataloader.dataset": dict(source=None, data_prefix=dict(img_path=str(images))),
    }
    score(config, save_untrained(load_config(config), tmp_path / "weights.pth"), tmp_path, options)
    assert {path.stem for path in (tmp_path / "masks").iterdir()} == {path.stem for path in images.iterdir()}


NAMES = ["coco/AR@1", "a+b", "a#b", "../up", "/root", "a//b/", "a/./b", "猫 (cat)", "decode.loss_ce"]


def test_names_stay_apart_and_inside_their_folder():
    names = list(with_portable_names(dict.fromkeys(NAMES, 0)))
    assert (len(names), names[0], names[-1]) == (len(NAMES), "coco/AR_at_1", "decode.loss_ce")
    for name in names:
        assert re.fullmatch(r"\w[\w ./-]*", name) and os.path.normpath(name) == name


@pytest.mark.skipif(not find_spec("mlflow"), reason="needs mlflow-skinny")
def test_mlflow_gets_every_score(mask_rcnn, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store := (tmp_path / "store").as_uri())
    import mlflow

    backends = {"visualizer.vis_backends": [dict(type="MLflowVisBackend", tracking_uri=store)]}
    options = backends | {"val_evaluator.classwise": True, "train_cfg.max_epochs": 1}
    score(mask_rcnn, train(mask_rcnn, tmp_path / "work", options), tmp_path / "work", options)
    runs = mlflow.search_runs(search_all_experiments=True, output_format="list")
    assert [run.info.status for run in runs] == ["FINISHED"] * 2
    (scores,) = history(tmp_path / "work")["val"]
    del scores["step"]
    assert any("@" in name for name in scores)
    assert with_portable_names(scores).items() <= runs[-1].data.metrics.items()
    with mlflow.start_run():
        mlflow.log_metrics(with_portable_names(dict.fromkeys(NAMES, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["upernet", "mask_rcnn", "detr"])
def test_the_hosts_other_hooks_run(name, request, tmp_path, capsys):
    config = load_config(request.getfixturevalue(name))
    trace, pipeline = tmp_path / "trace.json", config.train_dataloader.dataset.pipeline
    hooks = [
        *(dict(type=f"{kind}Hook") for kind in ("EMA", "EmptyCache", "SyncBuffers", "IterTimer")),
        *(dict(type=f"{kind}Hook") for kind in ("DistSamplerSeed", "mmdet.SyncNorm", "mmdet.NumClassCheck")),
        dict(type="mmdet.CheckInvalidLossHook", interval=1),
        dict(type="ProfilerHook", by_epoch=False, json_trace_path=str(trace)),
        dict(type=f"{'Seg' if name == 'upernet' else 'Det'}VisualizationHook", draw=True, interval=1),
        *[dict(type="PipelineSwitchHook", switch_epoch=1, switch_pipeline=pipeline)] * (name != "upernet"),
    ]
    run = train(config, tmp_path / "train", dict(custom_hooks=hooks))
    assert ("Switch pipeline now" in capsys.readouterr().out) == (name != "upernet")
    assert json.loads(trace.read_text())["traceEvents"]
    scores = score(config, run, tmp_path / "test", dict(custom_hooks=hooks))
    assert {key: scores[key] for key in run.scores} == pytest.approx(run.scores)
    for work in ("train", "test"):
        assert list((tmp_path / work).glob("*/vis_data/vis_image/*.png"))
