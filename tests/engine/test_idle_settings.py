"""A setting that would lose work or choose wrongly takes effect, or is refused before the first step."""

from contextlib import nullcontext

import pytest
import torch
from mmengine.optim import CosineAnnealingLR, LinearLR, MultiStepLR, PolyLR
from tiny_runs import names_in, train

from densevit.engine.training.monitor import check_schedule
from densevit.engine.training.saving import Saver
from densevit.engine.training.state import TrainState
from densevit.engine.work_folder import WorkFolder
from densevit.errors import UserError


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(train_cfg__max_iters=80), "to 0 after 50% of the run"),
        (dict(default_hooks__checkpoint__out_dir="elsewhere"), "out_dir, and give --work-dir"),
        (dict(runner_type="FlexibleRunner"), "runner_type=FlexibleRunner"),
    ],
)
def test_refused_before_a_step(upernet, tmp_path, options, message):
    with pytest.raises(SystemExit, match=message):
        train(upernet, tmp_path, **options)
    assert not names_in(tmp_path)


@pytest.mark.parametrize(
    "parts",
    [
        [(PolyLR, dict(end=50))],
        [(PolyLR, dict(end=100))],
        [(PolyLR, dict(end=50, eta_min=0.1))],
        [(LinearLR, dict(end=50))],
        [(LinearLR, dict(end=50, start_factor=1, end_factor=0))],
        [(LinearLR, dict(end=20)), (CosineAnnealingLR, dict(begin=20, end=60))],
        [(CosineAnnealingLR, dict(end=50, T_max=200))],
        [(MultiStepLR, dict(end=50, milestones=[2]))],
    ],
)
def test_a_schedule_is_refused_if_it_leaves_no_rate(parts):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedulers = [kind(optimizer, **options) for kind, options in parts]
    for _ in range(70):
        optimizer.step()
        for each in schedulers:
            each.step()
    with pytest.raises(UserError) if optimizer.param_groups[0]["lr"] < 0.01 else nullcontext():
        check_schedule(schedulers, TrainState(True, 3, 100))


@pytest.mark.parametrize(
    ("metric", "options", "best"),
    [("accuracy/nll", {}, 1), ("top1", {}, 3), ("misses", dict(less_keys=["miss"]), 1)],
)
def test_the_best_of_a_loss_is_its_least(tmp_path, metric, options, best):
    options = dict(options, save_best=metric)
    saver = Saver(TrainState(True, 1, 1), WorkFolder(tmp_path), options, lambda _: dict(meta={}), ())
    for value in (2.0, 1.0, 3.0):
        saver.keep_best({metric: value})
    assert torch.load(tmp_path / "best.pth")["meta"]["scores"][metric] == best
