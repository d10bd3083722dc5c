"""A batch that cannot be loaded ends the run with one message, and loses no step."""

import shutil

import pytest
from real_processes import run, two_ranks, with_hook
from tiny_runs import arguments, assert_same_run, history, names_in, newest, train

SAVED = r"saved after step {0}: --resume continues from \S+interim_iter_{0}.pth$"


@pytest.fixture
def data(upernet, tmp_path):
    return shutil.copytree(upernet.parent / "data", tmp_path / "data")


def test_an_image_that_goes_bad_is_named(upernet, finished, data, tmp_path):
    config = with_hook(upernet, tmp_path, type="Spoiler", step=2, images=str(data / "images/training"))
    with pytest.raises(SystemExit, match=rf"training/\S+ .*{SAVED.format(2)}"):
        train(config, tmp_path, "--data-root", data)
    assert_same_run(train(upernet, tmp_path, "--resume"), newest(finished))


def test_in_validation_and_in_a_worker_too(upernet, data, tmp_path):
    config = with_hook(upernet, tmp_path, type="Spoiler", step=1, images=str(data / "images/validation"))
    with pytest.raises(SystemExit, match=rf"^error: \S+validation/\S+ .*{SAVED.format(2)}"):
        train(config, tmp_path, "--data-root", data, train_cfg__val_interval=2, val_dataloader__num_workers=1)
    train(upernet, tmp_path, "--resume", train_cfg__val_interval=2)
    assert [row["step"] for row in history(tmp_path)["val"]] == [2, 4]


@pytest.mark.parametrize("during", ["train", "val"])
def test_a_dead_worker_does_not_cut_into_a_step(upernet, finished, tmp_path, during):
    config = with_hook(upernet, tmp_path, type="Spoiler", step=2, during=during)
    options = {f"{during}_dataloader.num_workers": 1, "train_cfg.val_interval": 2 if during == "val" else 9}
    assert run(arguments("train", config, tmp_path, **options)) == [1]
    assert names_in(tmp_path) == ["interim_iter_2.pth"]
    assert_same_run(train(upernet, tmp_path, "--resume"), newest(finished))


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rank_that_fails_saves(upernet, tmp_path, rank):
    config = with_hook(upernet, tmp_path, type="Spoiler", step=2, rank=rank)
    assert run(arguments("train", config, tmp_path, train_dataloader__num_workers=1), *two_ranks()) == [1, 1]
    assert names_in(tmp_path) == ["interim_iter_2.pth"]
    assert train(upernet, tmp_path, "--resume")["meta"]["iter"] == 4
