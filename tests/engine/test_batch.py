import pytest
import torch
from tiny_runs import history, newest, train

from densevit.configure.loading import find_config, load_config
from densevit.engine.batches.batch_plan import BatchPlan, plan_batch

HEADLINE = "mpvit_upernet_ade20k"


def planned(name, processes=1, **options):
    plan = plan_batch(load_config(name, options), processes)
    return plan.size, plan.passes


@pytest.mark.parametrize(
    ("processes", "expected"), [(1, (2, 8)), (3, (2, 3)), (4, (2, 2)), (8, (2, 1)), (16, (1, 1))]
)
def test_the_recipe_on_any_number_of_processes(processes, expected):
    assert planned(HEADLINE, processes) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mmseg::upernet/upernet_r50_4xb4-160k_ade20k-512x512.py", (4, 4)),
        ("mmdet::mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py", (2, 8)),
    ],
)
def test_a_stock_recipe_is_kept_also_by_a_child(name, expected, tmp_path):
    (tmp_path / "child_1xb1.py").write_text(f"_base_ = {name!r}")
    assert planned(tmp_path / "child_1xb1.py") == expected
    assert planned(name) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"train_dataloader.batch_size": 1}, (1, 16)),
        ({"train_dataloader.batch_size": 6}, (4, 4)),
        ({"train_dataloader.batch_size": 64}, (16, 1)),
        ({"train_dataloader.batch_size": 6, "auto_scale_lr.base_batch_size": None}, (6, 1)),
        ({"train_dataloader.batch_size": 4, "auto_scale_lr.base_batch_size": 8}, (4, 2)),
        ({"train_dataloader.batch_size": 1, "optim_wrapper.accumulative_counts": 3}, (1, 3)),
        ({"auto_scale_lr.enable": True}, (2, 1)),
    ],
)
def test_options_are_respected(options, expected):
    assert planned(HEADLINE, **options) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train_dataloader = dict(batch_size=2)", (2, 8)),
        ("train_dataloader = {'batch_size': 8}", (8, 2)),
        ("_base_.train_dataloader.batch_size = 4", (4, 4)),
        ("val_dataloader = dict(batch_size=1)", (2, 8)),
        ("train_dataloader = dict(batch_size=4)\nauto_scale_lr = dict(base_batch_size=8)", (4, 2)),
    ],
)
def test_a_users_file_is_respected_also_as_a_base(tmp_path, text, expected):
    (tmp_path / "own.py").write_text(f"_base_ = {str(find_config(HEADLINE))!r}\n{text}\n")
    (tmp_path / "child.py").write_text("_base_ = 'own.py'\n")
    assert planned(tmp_path / "child.py") == expected


def test_a_roomy_gpu_can_take_larger_batches():
    assert BatchPlan(2, 6, 1).enlargements() == [BatchPlan(12 // n, n, 1) for n in (1, 2, 3, 6)]


def test_the_log_says_how_and_the_schedule_counts_optimiser_steps(finished):
    log = next(finished.glob("*/*.log")).read_text()
    assert "4 images a step (2 at a time x 2 accumulated passes), as in the recipe" in log
    assert [row["lr"] for row in history(finished)["train"]] == pytest.approx(
        [1e-3, 5.5e-3, 1e-2, 1e-2], rel=0.01
    )
    checkpoint = newest(finished)
    assert {state["step"].item() for state in checkpoint["optimizer"]["state"].values()} == {4}
    assert checkpoint["state_dict"]["decode_head.bottleneck.bn.num_batches_tracked"] == 8


def test_a_batch_of_one_with_sync_bn_and_a_scaled_rate(upernet, tmp_path):
    assert load_config(upernet).model.decode_head.norm_cfg.type == "SyncBN"
    checkpoint = train(
        upernet, tmp_path, "--auto-scale-lr", train_dataloader__batch_size=1, train_cfg__max_iters=1
    )
    (row,) = history(tmp_path)["train"]
    assert checkpoint["meta"]["batch"] == dict(size=1, passes=1, processes=1)
    assert (row["skipped"], row["lr"]) == (0, pytest.approx(1e-3 / 4))
    assert all(torch.isfinite(value).all() for value in checkpoint["state_dict"].values())
