import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import real_processes
import torch
from real_processes import free_port, two_ranks, with_hook
from tiny_runs import arguments, assert_same_run, history, names_in, newest, score, train, write_rectangles

from densevit.configure.loading import load_config
from densevit.engine.hardware.distributed import find_launcher, rendezvous
from densevit.models.build import build_model

TOOLS = Path(__file__).parents[2] / "tools"
FROZEN = dict(model__backbone__frozen_stages=1, model__backbone__with_cp=True)


def gradients(checkpoint):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return {name: state["exp_avg"] * 10 for name, state in checkpoint["optimizer"]["state"].items()}


def assert_same_gradients(one, other):
    scale = max(gradient.abs().max() for gradient in gradients(one).values()).item()
    torch.testing.assert_close(gradients(one), gradients(other), rtol=1e-4, atol=1e-5 * scale)


@pytest.mark.parametrize("model", ["upernet", "mask_rcnn", "detr"])
def test_two_processes_train_and_score_as_one_does(request, tmp_path, model):
    config = request.getfixturevalue(model)
    length = {
        "train_cfg.max_iters" if model == "upernet" else "train_cfg.max_epochs": 2
        if model == "upernet"
        else 1
    }
    options = dict(FROZEN, default_hooks__checkpoint__interval=1, **length)
    (untrained := build_model(load_config(config))).init_weights()
    torch.save(
        untrained.state_dict(), options.setdefault("load_from", tmp_path / "start.pth")
    )  # to be frozen
    alone = {}
    if model == "upernet":
        # SyncBN makes two processes one batch, and dropout differs with the batch.
        options |= {f"model.{head}_head.dropout_ratio": 0 for head in ("decode", "auxiliary")}
        options |= {"model.backbone.drop_path_rate": 0.0}
        alone = {"train_dataloader.batch_size": 4}
    if model == "detr":
        # DETR divides its box losses by the objects of all processes, as one batch would and two passes do
        # not. Its class loss is a mean per process, and padding and dropout differ with the batch.
        options |= {"model.criterion.class_weight": 0, "model.transformer.dropout": 0.0}
        options |= {"train_dataloader.batch_sampler": None, "model.data_preprocessor.pad_size_divisor": 80}
        alone = {"train_dataloader.batch_size": 4}
    assert real_processes.run(arguments("train", config, tmp_path / "two", **options), *two_ranks()) == [0, 0]
    train(config, tmp_path / "one", **options | alone | {"model__backbone__with_cp": False})
    one, two = (torch.load(tmp_path / name / "iter_1.pth", weights_only=True) for name in ("one", "two"))
    assert two["meta"]["batch"] == dict(size=2, passes=1, processes=2)
    assert_same_gradients(one, two)
    assert len(gradients(two)) < len(gradients_of_all(two))
    # Three images on two processes: the sampler repeats one.
    scores = score(config, tmp_path / "one", (tmp_path / "two/last_checkpoint").read_text(), **options)
    (validated,) = history(tmp_path / "two")["val"]
    assert scores | {"step": validated["step"]} == pytest.approx(validated)


def gradients_of_all(checkpoint):
    return [name for name in checkpoint["state_dict"] if name.endswith(("weight", "bias"))]


@pytest.mark.parametrize(
    "model", ["upernet", *(pytest.param(name, marks=pytest.mark.slow) for name in ("mask_rcnn", "detr"))]
)
def test_resume_after_a_killed_rank(request, tmp_path, model):
    config, work = request.getfixturevalue(model), tmp_path / "work"
    options = dict(default_hooks__checkpoint__interval=1, auto_scale_lr__base_batch_size=8)
    assert real_processes.run(arguments("train", config, tmp_path, **options), *two_ranks()) == [0, 0]
    fated = with_hook(config, tmp_path, step=3, rank=1, what="SIGKILL")
    assert real_processes.run(arguments("train", fated, work, **options), *two_ranks()) == [
        1,
        -signal.SIGKILL,
    ]
    assert newest(work)["meta"]["iter"] == 2
    assert real_processes.run(arguments("train", config, work, "--resume", **options), *two_ranks()) == [0, 0]
    assert_same_run(newest(work), newest(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mask_rcnn", "detr"])
def test_a_rank_whose_images_hold_no_objects(request, tmp_path, model):
    annotations = write_rectangles(tmp_path / "data", train=8, val=2) / "annotations/instances_train2017.json"
    content = json.loads(annotations.read_text())
    annotations.write_text(json.dumps(content | {"annotations": content["annotations"][:2]}))
    options = dict(train_dataloader__dataset__filter_cfg=None, train_cfg__val_interval=2)
    command = arguments(
        "train", request.getfixturevalue(model), tmp_path, "--data-root", tmp_path / "data", **options
    )
    assert real_processes.run(command, *two_ranks()) == [0, 0]
    assert [row["skipped"] for row in history(tmp_path)["train"]] == [0] * 4


def test_sigterm_to_one_slurm_task_stops_both_at_one_step(upernet, tmp_path):
    job = dict(
        SLURM_NTASKS="2", SLURM_STEP_NUM_TASKS="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
    )
    tasks = [dict(job, SLURM_PROCID=rank, SLURM_LOCALID=rank) for rank in "01"]
    config = with_hook(upernet, tmp_path, step=2, rank=1, what="SIGTERM")
    assert real_processes.run(arguments("train", config, tmp_path), *tasks) == [128 + signal.SIGTERM] * 2
    assert names_in(tmp_path) == ["interim_iter_2.pth"]
    assert newest(tmp_path)["meta"]["batch"]["processes"] == 2
    assert train(upernet, tmp_path, "--resume")["meta"]["batch"] == dict(size=2, passes=2, processes=1)


def test_a_nan_on_one_rank_skips_the_step_on_both(upernet, tmp_path):
    config = with_hook(upernet, tmp_path, step=2, rank=1, what="nan")
    command = arguments(
        "train", config, tmp_path, default_hooks__checkpoint__interval=1, train_cfg__max_iters=3
    )
    assert real_processes.run(command, *two_ranks()) == [0, 0]
    first, second = (torch.load(tmp_path / f"iter_{step}.pth", weights_only=True) for step in (1, 2))
    assert_same_run(first, second | {"meta": first["meta"]})
    assert [row["skipped"] for row in history(tmp_path)["train"]] == [0, 1, 0]


def test_slurm_finds_its_first_machine(tmp_path, monkeypatch):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\n[ "$*" = "show hostnames gpu[07-08]" ] && printf "gpu07\\ngpu08\\n"\n')
    scontrol.chmod(0o755)
    job = dict(SLURM_NTASKS="16", SLURM_PROCID="9", SLURM_LOCALID="1", SLURM_JOB_ID="1234567")
    monkeypatch.setattr(os, "environ", job | dict(SLURM_NODELIST="gpu[07-08]", PATH=str(tmp_path)))
    assert find_launcher() == "none"  # a batch script, not srun
    expected = dict(RANK="9", WORLD_SIZE="16", LOCAL_RANK="1", MASTER_ADDR="gpu07", MASTER_PORT="24567")
    assert rendezvous("slurm") == expected


def test_a_launcher_that_is_not_there_is_named(upernet, tmp_path):
    with pytest.raises(SystemExit, match="--launcher slurm needs SLURM_PROCID"):
        train(upernet, tmp_path, "--launcher", "slurm")


@pytest.mark.slow
def test_the_torchrun_scripts(upernet, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for script, *words in (["dist_train.sh"], ["dist_test.sh", tmp_path / "best.pth"]):
        command = [TOOLS / script, upernet, *words, "2", "--work-dir", tmp_path, "--device", "cpu"]
        subprocess.run(
            command, check=True, env=dict(os.environ, PATH=path, PORT=str(free_port())), timeout=900
        )
    assert newest(tmp_path)["meta"]["batch"]["processes"] == 2
    together = (tmp_path / "metrics.json").read_text()
    report = (tmp_path / "report.html").read_bytes()
    score(upernet, tmp_path, tmp_path / "best.pth")
    assert (tmp_path / "metrics.json").read_text() == together
    assert (tmp_path / "report.html").read_bytes() == report
