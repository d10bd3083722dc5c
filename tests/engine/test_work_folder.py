import shutil

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny_runs import assert_same_run, history, names_in, newest, train

from densevit.engine import work_folder
from densevit.engine.evaluation import Evaluation
from densevit.engine.training import saving


def test_a_run_leaves_curves_and_tensorboard_events(finished):
    rows = history(finished)
    assert [row["step"] for row in rows["train"]] == [1, 2, 3, 4]
    assert Image.open(finished / "curves.png").size == (1500, 400)
    events = EventAccumulator(str(next(finished.glob("*/vis_data")))).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(
        [r["loss"] for r in rows["train"]]
    )
    assert events.Scalars("mIoU")[0].value == pytest.approx(rows["val"][0]["mIoU"])


def test_the_console_is_short_and_the_log_has_the_rest(upernet, tmp_path, capfd):
    train(upernet, tmp_path, train_cfg__max_iters=2)
    out, err = capfd.readouterr()
    assert len(out.splitlines()) <= 9 and not err
    assert "step 1/2" in out and "left" in out
    log = next(tmp_path.glob("*/*.log")).read_text()
    assert all(text in log for text in ("step 1/2", "System environment", "decode.loss_ce", "balloon"))


def test_a_new_run_in_a_used_folder_loses_nothing(upernet, finished, tmp_path):
    work = shutil.copytree(finished, tmp_path / "work")
    own = shutil.copy(upernet, work / "config.py")
    for _ in range(2):
        train(own, work, "--pretrained", work / "best.pth", train_cfg__max_iters=1)
    first, _ = sorted(work.glob("earlier_*"))
    for path in [*finished.glob("*.pth"), finished / "history.json", finished / "curves.png"]:
        assert (first / path.name).read_bytes() == path.read_bytes()
    assert own.read_bytes() == upernet.read_bytes()
    assert names_in(work) == ["best.pth", "iter_1.pth"]


def test_a_run_that_cannot_start_moves_nothing(upernet, finished, tmp_path):
    work = shutil.copytree(finished, tmp_path / "work")
    with pytest.raises(SystemExit, match="no weights file"):
        train(upernet, work, "--pretrained", tmp_path / "absent.pth")
    assert names_in(work) == names_in(finished)


def test_two_runs_do_not_share_a_folder(upernet, tmp_path, monkeypatch):
    monkeypatch.setattr(work_folder, "LOCK_PATIENCE", 0)
    with (
        work_folder.WorkFolder(tmp_path).claimed(),
        pytest.raises(SystemExit, match="Another run is training"),
    ):
        train(upernet, tmp_path)


def test_a_full_disk_spares_the_last_checkpoint(upernet, finished, tmp_path):
    resource = pytest.importorskip("resource")
    shutil.copy(finished / "iter_2.pth", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = work_folder.write_checkpoint

    def write_on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
        try:
            write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(SystemExit, match=r"iter_4.pth.*too large.*--resume"),
    ):
        patch.setattr(work_folder, "write_checkpoint", write_on_a_full_disk)
        train(upernet, tmp_path, "--resume", default_hooks__checkpoint__max_keep_ckpts=1)
    assert [path.name for path in tmp_path.glob("*.pth*")] == ["iter_2.pth"]
    assert_same_run(train(upernet, tmp_path, "--resume"), newest(finished))


def test_the_best_is_kept_across_a_resume_and_old_checkpoints_are_pruned(upernet, tmp_path, monkeypatch):
    scores = {1: 10.0, 2: 30.0, 3: 20.0, 4: 25.0}
    rows = (dict(aAcc=step, mIoU=score) for step, score in scores.items())
    monkeypatch.setattr(Evaluation, "run", lambda self: next(rows))
    options = {
        "train_cfg.val_interval": 1,
        "default_hooks.checkpoint.interval": 2,
        "default_hooks.checkpoint.max_keep_ckpts": 1,
        "default_hooks.checkpoint.save_best": "auto,aAcc",
    }
    second = train(upernet, tmp_path, train_cfg__max_iters=2, **options)
    train(upernet, tmp_path, "--resume", **options)
    assert names_in(tmp_path) == ["best.pth", "best_aAcc.pth", "iter_4.pth"]
    best = torch.load(tmp_path / "best.pth", weights_only=True)
    torch.testing.assert_close(best["state_dict"], second["state_dict"], rtol=0, atol=0)
    assert torch.load(tmp_path / "best_aAcc.pth", weights_only=True)["meta"]["iter"] == 4


def test_a_long_interval_still_saves_now_and_then(upernet, tmp_path, monkeypatch):
    seen = []
    after_step = saving.Saver.after_step
    monkeypatch.setattr(saving, "LONGEST_UNSAVED", 0)
    monkeypatch.setattr(
        saving.Saver,
        "after_step",
        lambda self, needed: (after_step(self, needed), seen.append(names_in(tmp_path))),
    )
    train(upernet, tmp_path, train_cfg__max_iters=3)
    assert seen == [["interim_iter_1.pth"], ["interim_iter_2.pth"], ["iter_3.pth"]]


def test_checkpoints_can_go_by_epoch(detr, tmp_path):
    train(detr, tmp_path, default_hooks__checkpoint__by_epoch=True, default_hooks__checkpoint__interval=1)
    assert names_in(tmp_path) == ["best.pth", "epoch_1.pth", "epoch_2.pth"]
    assert "coco/bbox_mAP" in torch.load(tmp_path / "best.pth", weights_only=True)["meta"]["scores"]
