import shutil

import pytest
import torch
from real_processes import with_hook
from tiny_runs import assert_same_run, history, names_in, newest, score, train

from densevit.data.scenes import CLASSES, write_scenes


def learning(work):
    return [(row["step"], row["loss"], row["lr"]) for row in history(work)["train"]]


def test_two_and_two_steps_equal_four(upernet, finished, tmp_path):
    train(upernet, tmp_path, "--resume", train_cfg__max_iters=2)
    other_seed = dict(randomness__seed=None, train_dataloader__num_workers=2)
    assert_same_run(train(upernet, tmp_path, "--resume", **other_seed), newest(finished))
    assert learning(tmp_path) == learning(finished)


def test_another_seed_gives_another_run(upernet, finished, tmp_path):
    with pytest.raises(AssertionError, match="not equal"):
        assert_same_run(train(upernet, tmp_path, randomness__seed=1), newest(finished))


@pytest.mark.parametrize(("model", "step"), [("mask_rcnn", 2), ("detr", 3)])
def test_an_epoch_schedule_resumes_inside_and_between_epochs(request, tmp_path, model, step):
    config = request.getfixturevalue(model)
    whole = train(config, tmp_path / "whole", default_hooks__checkpoint__interval=step)
    resumed = train(config, tmp_path / "resumed", "--resume", tmp_path / "whole" / f"iter_{step}.pth")
    assert_same_run(resumed, whole)
    assert learning(tmp_path / "resumed") == learning(tmp_path / "whole")
    assert history(tmp_path / "resumed")["val"] == history(tmp_path / "whole")["val"]
    rates = [rate / 1e-4 for *_, rate in learning(tmp_path / "whole")]
    assert rates == pytest.approx([0.1, 0.325, 0.55, 0.0775, 0.1, 0.1])
    assert (whole["meta"]["epoch"], whole["meta"]["iter"]) == (2, 6)
    with pytest.raises(SystemExit, match=r"An epoch had 3 steps of 4 images and now has 5 of 2"):
        train(config, tmp_path / "whole", "--resume", auto_scale_lr__base_batch_size=2)


def test_a_weight_average_and_the_loss_scale_resume_too(upernet, tmp_path):
    config = with_hook(upernet, tmp_path, type="EMAHook", momentum=0.3)
    flags, options = (
        ["--precision", "fp16"],
        dict(train_cfg__max_iters=3, default_hooks__checkpoint__interval=2),
    )
    whole = train(config, tmp_path / "whole", *flags, **options)
    resumed = train(
        config, tmp_path / "resumed", *flags, "--resume", tmp_path / "whole/iter_2.pth", **options
    )
    assert_same_run(resumed, whole)
    assert resumed["loss_scaler"] == whole["loss_scaler"] != {}
    torch.testing.assert_close(resumed["ema_state_dict"], whole["ema_state_dict"], rtol=0, atol=0)


def test_a_lengthened_schedule_takes_effect(upernet, tmp_path):
    train(upernet, tmp_path, train_cfg__max_iters=2, param_scheduler__1__begin=0, param_scheduler__1__end=2)
    train(upernet, tmp_path, "--resume")
    assert learning(tmp_path)[-1][2] == pytest.approx(1e-2)


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(upernet, finished, tmp_path, capsys):
    work = shutil.copytree(finished, tmp_path / "work")
    (work / "iter_4.pth").write_bytes((work / "iter_4.pth").read_bytes()[:1000])
    assert_same_run(train(upernet, work, "--resume"), newest(finished))
    assert "iter_4.pth is cut off" in capsys.readouterr().out


def test_resuming_a_finished_run_changes_nothing(upernet, finished, tmp_path):
    work = shutil.copytree(finished, tmp_path / "work")
    train(upernet, work, "--resume")
    assert names_in(work) == names_in(finished)
    assert history(work) == history(finished)


def test_resuming_an_older_checkpoint_keeps_the_later_ones(upernet, finished, tmp_path):
    work = shutil.copytree(finished, tmp_path / "work")
    train(upernet, work, "--resume", work / "iter_3.pth", optim_wrapper__optimizer__lr=0.5)
    (earlier,) = work.glob("earlier_*")
    assert (earlier / "iter_4.pth").read_bytes() == (finished / "iter_4.pth").read_bytes()
    assert [step for step, *_ in learning(work)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("file", "options", "message"),
    [
        ("best.pth", {}, "cannot be resumed.*--pretrained"),
        ("iter_9.pth", {}, "no weights file"),
        ("iter_2.pth", {"model.decode_head.channels": 16}, "channels is 16 in the config.*--pretrained"),
        ("iter_2.pth", {"model.decode_head.align_corners": True}, "align_corners is True in the config"),
        ("iter_2.pth", {"model.auxiliary_head.channels": 24}, "another size"),
        ("iter_2.pth", {"optim_wrapper.optimizer.type": "Adam"}, "trained with AdamW"),
    ],
)
def test_what_cannot_be_resumed_is_named(upernet, finished, tmp_path, file, options, message):
    with pytest.raises(SystemExit, match=message):
        train(upernet, tmp_path, "--resume", finished / file, **options)


@pytest.mark.parametrize("has_fingerprints", [True, False])
def test_a_record_from_other_data_is_measured_again(upernet, finished, tmp_path, capsys, has_fingerprints):
    work = shutil.copytree(finished, tmp_path / "work")
    for name in ("best.pth", "iter_4.pth"):
        checkpoint = torch.load(work / name, weights_only=True)
        checkpoint["meta"]["scores"] = dict(mIoU=99.0)
        checkpoint["state_dict"]["decode_head.conv_seg.bias"][-1] += 1e3 * (name == "best.pth")  # all balloon
        if not has_fingerprints:
            del checkpoint["meta"]["fingerprints"]
        torch.save(checkpoint, work / name)
    other = ["--data-root", write_scenes(tmp_path / "data", train=6, val=3, size=(64, 56), seed=1)]
    train(upernet, work, "--resume", *other, train_cfg__max_iters=5)
    assert ("training data differ" in capsys.readouterr().out) == has_fingerprints
    best = torch.load(work / "best.pth", weights_only=True)["meta"]
    assert best["scores"] == score(upernet, work, work / "best.pth", *other)
    assert best["scores"]["mIoU"] >= history(work)["val"][-1]["mIoU"]


def test_a_moved_folder_is_the_same_data_and_other_classes_are_refused(upernet, finished, tmp_path, capsys):
    work = shutil.copytree(finished, tmp_path / "work")
    train(
        upernet, work, "--resume", "--data-root", shutil.copytree(upernet.parent / "data", tmp_path / "data")
    )
    assert "Warning" not in capsys.readouterr().out
    assert (work / "best.pth").read_bytes() == (finished / "best.pth").read_bytes()
    with pytest.raises(SystemExit, match="other classes"):
        train(upernet, work, "--resume", metainfo__classes=",".join(reversed(CLASSES)))


def test_a_smaller_batch_size_takes_effect_on_resuming(upernet, finished, tmp_path):
    resumed = train(upernet, tmp_path, "--resume", finished / "iter_3.pth", train_dataloader__batch_size=1)
    assert resumed["meta"]["batch"] == dict(size=1, passes=4, processes=1)


def test_the_first_format_notices_data_of_another_size(upernet, finished, tmp_path, capsys):
    checkpoint = torch.load(finished / "iter_2.pth", weights_only=True)
    del checkpoint["meta"]["fingerprints"]
    torch.save(checkpoint, tmp_path / "old.pth")
    other = ["--data-root", write_scenes(tmp_path / "data", train=30, val=1, size=(64, 56), seed=1)]
    train(upernet, tmp_path / "work", "--resume", tmp_path / "old.pth", *other, train_cfg__max_iters=3)
    assert "training data differ" in capsys.readouterr().out


@pytest.mark.parametrize("key", ["seed", "iter", "batch", "dataset_meta", "steps_per_epoch"])
def test_a_malformed_meta_is_not_resumed(upernet, finished, tmp_path, key):
    checkpoint = torch.load(finished / "iter_2.pth", weights_only=True)
    checkpoint["meta"][key] = "3"
    torch.save(checkpoint, tmp_path / "odd.pth")
    with pytest.raises(SystemExit, match=r"odd\.pth .*(cannot be resumed|malformed)"):
        train(upernet, tmp_path, "--resume", tmp_path / "odd.pth")
