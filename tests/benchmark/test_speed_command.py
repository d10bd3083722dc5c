import json
import os
import subprocess
import sys

import pytest
import torch

from densevit import cli
from densevit.benchmark.speed import catalogue
from densevit.benchmark.speed.catalogue import ROWS, select
from densevit.benchmark.speed.kernel_calls import KERNELS
from densevit.benchmark.speed.row import Row, within_tolerance

# One row of each kind runs by default, and the others with the slow tests.
QUICK = ["upernet-swin-predict", "detr-loss", "sasa", "evaluation"]
NEED_MORE = ("tests", "kernel", "precision")


def speed(out, *words):
    cli.main(["speed", *words, "--small", "--device", "cpu", "--out", str(out)])
    return saved(out)


def saved(out):
    return {result["name"]: result for result in json.loads((out / "speed.json").read_text())}


def side(seconds, **figures):
    return dict(time=dict(median=seconds, low=seconds, high=seconds, repeats=1), **figures)


@pytest.fixture
def add_row(monkeypatch):
    def add(name, run, **targets):
        monkeypatch.setitem(catalogue.ROWS, name, Row(name, run, **targets))

    return add


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
        for name in ROWS
        # The others differ from one of these only in size.
        if not name.startswith((*NEED_MORE, "sizes")) and not name.endswith("16")
    ],
)
def test_a_row_runs_small(name, tmp_path):
    result = speed(tmp_path, name)[name]
    assert result["sides"]["ours"]["time"]["median"] > 0
    if "mpvit" in name:
        assert "no peer" in result["note"] and "speedup" not in result
    else:
        assert result["speedup"] > 0 and result.get("error", 0) < 1e-4


@pytest.mark.slow
def test_the_kernel_rows_run_in_the_interpreter(tmp_path):
    pytest.importorskip("triton")
    command = [
        sys.executable,
        "-m",
        "densevit",
        "speed",
        "kernel",
        "--small",
        "--device",
        "cpu",
        "--out",
        tmp_path,
    ]
    subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    assert [result["error"] < 1e-4 for result in saved(tmp_path).values()] == [True] * len(KERNELS)


@pytest.mark.slow
def test_the_gain_from_precision_is_a_row_apart(tmp_path):
    result = speed(tmp_path, "precision-swin", "--precision", "bf16")["precision-swin"]
    assert result["speedup"] > 0 and not result["targets"]


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernels_call_is_valid(name):
    function, inputs = KERNELS[name](True, torch.device("cpu"))
    assert torch.utils._pytree.tree_leaves(function(*inputs))[0].isfinite().all()


def test_targets_are_judged_and_compiling_is_priced(tmp_path, add_row, capsys):
    sides = dict(
        ours=side(1.0, macs=7, synchronisations=2, compile_time=30.0),
        eager=side(1.25),
        peer=side(2.0, macs=10),
    )
    add_row(
        "made", lambda trial: dict(sides=sides), gpu=3, cpu=1.5, at_most=dict(macs=0.6), synchronisations=2
    )
    result = speed(tmp_path, "made")["made"]
    assert {target["figure"]: target["met"] for target in result["targets"]} == dict(
        synchronisations=True, speedup=True, macs=False
    )
    table = capsys.readouterr().out
    assert "2.00x (1.5)" in table and "macs 0.7 (0.6, MISSED)" in table and "repaid in 120 steps" in table


def test_parts_add_up_and_a_failure_loses_nothing(tmp_path, add_row):
    def interrupted(trial):
        raise KeyboardInterrupt

    for name in ("made-a", "made-b", "made-c"):
        add_row(name, lambda trial: dict(sides=dict(ours=side(1.0))))
    add_row("made-b", lambda trial: within_tolerance(float("nan")))
    add_row("made-d", interrupted)
    assert "not run" in speed(tmp_path, "tests")["tests"]["note"]
    with pytest.raises(SystemExit, match="These rows failed: made-b"):
        speed(tmp_path, "made-b", "made-c")
    with pytest.raises(SystemExit, match="130"):
        speed(tmp_path, "made-a", "made-d")
    results = saved(tmp_path)
    assert list(results) == ["tests", "made-a", "made-b", "made-c"]
    assert "outputs differ" in results["made-b"]["note"]


def test_other_conditions_get_a_table_of_their_own(tmp_path):
    speed(tmp_path, "tests")
    speed(tmp_path, "tests", "--backend", "plain")
    speed(tmp_path, "tests")
    assert (tmp_path / "speed.md").read_text().count("| tests ") == 2


def test_selection(capsys):
    assert [row.name for row in select(["detr", "upernet-*-predict"])] == [
        "upernet-mpvit-predict",
        "upernet-swin-predict",
        "detr-train",
        "detr-loss",
    ]
    assert select([], on_gpu=True) == list(ROWS.values())
    assert all(row.cpu for row in select([], on_gpu=False))
    with pytest.raises(SystemExit, match="Did you mean sasa"):
        cli.main(["speed", "sas", "--list"])
    cli.main(["speed", "--list"])
    assert len(capsys.readouterr().out.splitlines()) == len(ROWS) + 2
