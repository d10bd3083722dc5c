import random
import signal
import time

import pytest
import real_processes
from real_processes import kill, started, wait_until, with_hook
from tiny_runs import arguments, assert_same_run, history, names_in, newest, train

from densevit.engine.work_folder import WorkFolder


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_to_the_whole_job_saves_first(upernet, finished, tmp_path, name):
    config = with_hook(upernet, tmp_path, step=2, what=name)
    command = arguments("train", config, tmp_path, train_dataloader__num_workers=2)
    assert real_processes.run(command) == [128 + getattr(signal, name)]
    assert names_in(tmp_path) == ["interim_iter_2.pth"]
    assert_same_run(train(upernet, tmp_path, "--resume"), newest(finished))
    assert names_in(tmp_path) == ["best.pth", "iter_4.pth"]


def test_a_validation_that_was_cut_short_is_repeated(upernet, finished, tmp_path):
    config = with_hook(upernet, tmp_path, step=3, what="SIGTERM", during="val")
    options = dict(train_cfg__val_interval=3, val_dataloader__num_workers=1)
    assert real_processes.run(arguments("train", config, tmp_path, **options)) == [128 + signal.SIGTERM]
    assert history(tmp_path)["val"] == []
    assert_same_run(train(upernet, tmp_path, "--resume", **options), newest(finished))
    assert [row["step"] for row in history(tmp_path)["val"]] == [3, 4]


def test_a_killed_runs_workers_do_not_keep_its_folder(mask_rcnn, tmp_path):
    """Large masks fill the workers' pipe. Only the main process is killed, as by the kernel or `kill -9`."""
    options = {
        "train_dataloader.num_workers": 2,
        "train_dataloader.dataset.pipeline.2.scale": "(200,160)",
        "train_cfg.max_epochs": 100,
        "default_hooks.checkpoint.interval": 1,
    }
    with started(arguments("train", mask_rcnn, tmp_path, **options)) as [process]:
        wait_until((tmp_path / "last_checkpoint").exists, process)
        process.kill()
        with WorkFolder(tmp_path).claimed():
            assert WorkFolder(tmp_path).read_newest()


@pytest.mark.slow
def test_twenty_kills_at_random_moments(upernet, tmp_path):
    options = {
        "train_cfg.max_iters": 8,
        "train_cfg.val_interval": 3,
        "train_dataloader.num_workers": 1,
        "default_hooks.checkpoint.interval": 1,
        "default_hooks.checkpoint.max_keep_ckpts": 1,
    }
    whole = train(upernet, tmp_path / "whole", **options)
    moments, reached = random.Random(0), set()
    for attempt in range(20):
        work = tmp_path / str(attempt)
        step = moments.randrange(7)
        with started(arguments("train", upernet, work, **options)) as [process]:
            # Half the kills aim at a file that is being written.
            pattern = ".*.pth.partial" if attempt % 2 else ".lock"
            wait_until(lambda work=work, step=step: saved_step(work) >= step, process)
            wait_until(lambda work=work, pattern=pattern: any(work.glob(pattern)), process)
            time.sleep(0 if attempt % 2 else moments.uniform(0, 0.15))
            kill(process)
        assert process.exitcode == -signal.SIGKILL
        reached.add(saved_step(work))
        assert_same_run(train(upernet, work, "--resume", **options), whole)
        assert history(work)["val"] == history(tmp_path / "whole")["val"]
        assert names_in(work) == ["best.pth", "iter_8.pth"]
    assert len(reached) >= 5


def saved_step(work):
    return max((int(path.stem.removeprefix("iter_")) for path in work.glob("iter_*.pth")), default=0)
