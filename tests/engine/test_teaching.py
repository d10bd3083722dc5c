import pickle
from types import SimpleNamespace

import pytest
import real_processes
import torch
from hypothesis import given
from hypothesis import strategies as st
from loopback import serving
from real_processes import two_ranks, with_hook
from tiny_backbones import TINY
from tiny_classifiers import tiny_backbone
from tiny_runs import arguments, assert_same_run, history, newest, score, train
from torch._dynamo.testing import CompileCounterWithBackend

from densevit.benchmark.synchronisations import count_synchronisations
from densevit.configure.loading import load_config
from densevit.configure.writing import write_config
from densevit.engine.acceleration.workload import Workload, training_loss
from densevit.engine.compilation import compile_method
from densevit.engine.hardware.device import send
from densevit.engine.step import TrainStep
from densevit.engine.training import teaching
from densevit.engine.training.starting import start
from densevit.errors import UserError
from densevit.models.backbones.base import Weights
from densevit.models.backbones.mpvit import MPViT
from densevit.models.backbones.vit import DINOv2
from densevit.models.build import build_model, scope_of
from densevit.models.feature_distillation import FEWEST_PATCHES, MOST_PATCHES, teacher_grid
from densevit.tasks import task_of

SHORT = dict(train_cfg__max_iters=1, val_dataloader=None)
NOT_THE_PAPERS = "not the paper's start"


@pytest.fixture
def tiny_teacher(monkeypatch):
    def create(name, pretrained, out_indices):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return DINOv2(dict(TINY["dinov2"], patch=4), out_indices=out_indices, image_size=32)

    monkeypatch.setattr(teaching, "create_backbone", create)
    monkeypatch.setattr(DINOv2, "published", lambda self: Weights(""))


@pytest.fixture
def published(upernet, server, tmp_path, monkeypatch):
    """A config that wants published weights, which `server` has not got."""
    monkeypatch.setattr(MPViT, "published", lambda self: Weights(f"{server.url}/mpvit.pth"))
    init_cfg = dict(type="Pretrained", checkpoint="imagenet")
    path = tmp_path / "published.py"
    path.write_text(f"_base_ = {str(upernet)!r}\nmodel = dict(backbone=dict(init_cfg={init_cfg!r}))\n")
    return path


def test_the_headline_config_trains_when_its_weights_are_gone(shared, server, tmp_path, capsys):
    """With the real teacher. Only the crops, the batch, the schedule and the heads' width are cut."""
    small = {
        "crop_size": "(64,64)",
        "model.data_preprocessor.size": "(64,64)",
        "model.decode_head.channels": 16,
        "auto_scale_lr.base_batch_size": 2,
        "train_dataloader.num_workers": 0,
    }
    root = ("--data-root", shared / "data" / "ade")
    checkpoint = train("mpvit_upernet_ade20k", tmp_path, *root, **small, **SHORT)
    assert {path for path, _ in server.requests} == {"/mpvit_small.pth"}
    printed = capsys.readouterr().out
    assert "HTTP 404" in printed and NOT_THE_PAPERS in printed and "raised to 0.0005" in printed
    assert NOT_THE_PAPERS in checkpoint["meta"]["distilled_from"]
    assert history(tmp_path)["train"][0]["loss_teacher"] > 0


def test_every_record_says_so_and_holds_only_the_model(published, server, tiny_teacher, finished, tmp_path):
    server.files["/mpvit.pth"] = b"<!DOCTYPE html><title>File deleted</title>"
    last = train(published, tmp_path, train_cfg__max_iters=1)
    best = torch.load(tmp_path / "best.pth", weights_only=True)
    assert last["state_dict"].keys() == best["state_dict"].keys() == newest(finished)["state_dict"].keys()
    assert best.keys() == {"meta", "state_dict"}
    assert NOT_THE_PAPERS in score(published, tmp_path, tmp_path / "best.pth")["distilled_from"]
    tuned = train(published, tmp_path / "tuned", "--pretrained", tmp_path / "best.pth", **SHORT)
    assert NOT_THE_PAPERS in tuned["meta"]["distilled_from"] and "projectors" not in tuned


def test_weights_that_are_there_need_no_teacher(published, server, finished, tmp_path):
    server.files["/mpvit.pth"] = (finished / "best.pth").read_bytes()
    checkpoint = train(published, tmp_path, **SHORT)
    assert "distilled_from" not in checkpoint["meta"] and "projectors" not in checkpoint


def test_nothing_else_falls_back(published, server, tiny_teacher, tmp_path, monkeypatch):
    def refused(cause, *flags, **options):
        with pytest.raises(SystemExit, match=f"{cause}.*--pretrained distil"):
            train(published, tmp_path, *flags, **options, **SHORT)

    refused("gone", "--pretrained", "imagenet")
    refused("gone", "--pretrained", f"{server.url}/mine.pth")
    refused("gone", model__backbone__init_cfg__checkpoint=f"{server.url}/mine.pth")
    server.files["/mpvit.pth"] = 503
    refused("503")
    with serving() as stopped:
        monkeypatch.setenv("DENSEVIT_MIRROR", stopped.url)
    refused("refused")


def test_a_teacher_that_cannot_be_had_is_named(published, server, tmp_path, monkeypatch):
    monkeypatch.setattr(DINOv2, "published", lambda self: Weights(f"{server.url}/dinov2.pth"))
    with pytest.raises(SystemExit, match=r"teacher is not available.*dinov2\.pth") as caught:
        train(published, tmp_path, **SHORT)
    assert "distil" not in str(caught.value)


def test_resumes_exactly_and_does_not_ask_again(published, server, tiny_teacher, finished, tmp_path):
    config = with_hook(published, tmp_path, type="EMAHook", momentum=0.3)
    flags = ("--precision", "bf16")
    options = dict(
        default_hooks__checkpoint__interval=2,
        model__backbone__frozen_stages=1,
        optim_wrapper__optimizer__lr=1e-4,
    )
    whole = train(config, tmp_path / "whole", *flags, **options)
    server.files["/mpvit.pth"] = (finished / "best.pth").read_bytes()
    server.requests.clear()
    resumed = train(
        config, tmp_path / "resumed", *flags, "--resume", tmp_path / "whole/iter_2.pth", **options
    )
    assert server.requests == []
    assert_same_run(resumed, whole)
    for key in ("projectors", "ema_state_dict"):
        torch.testing.assert_close(resumed[key], whole[key], rtol=0, atol=0)
    assert resumed["meta"]["distilled_from"] == whole["meta"]["distilled_from"]


def test_two_processes_give_the_gradients_of_one(upernet, server, tmp_path):
    """Only the first process can get the published weights, so both must do without."""
    backbone = dict(arch="tiny", drop_path_rate=0.0, norm_cfg=dict(type="BN"))
    backbone["init_cfg"] = dict(type="Pretrained", checkpoint="imagenet")
    model = dict(backbone=backbone, decode_head=dict(in_channels=[96, 176, 216, 216]))
    config = tmp_path / "config.py"
    write_config(load_config(upernet, {"model": model, "model.auxiliary_head.in_channels": 216}), config)
    torch.save(MPViT("tiny").state_dict(), tmp_path / "mpvit_tiny.pth")
    first, second = two_ranks()
    ranks = (first | {"DENSEVIT_MIRROR": str(tmp_path)}, second)
    assert real_processes.run(arguments("train", config, tmp_path / "two", **SHORT), *ranks) == [0, 0]
    runs = newest(tmp_path / "two"), train(config, tmp_path / "one", **SHORT)
    two, one = (
        {name: state["exp_avg"] for name, state in run["optimizer"]["state"].items() if "projectors" in name}
        for run in runs
    )
    assert one
    torch.testing.assert_close(two, one, rtol=1e-3, atol=1e-6)


def taught(name, options=None, device="cpu"):
    """The config, the model, its hook, and a batch."""
    config = load_config(name, {"distil.when": "always", **(options or {})})
    model = build_model(config).to(device)
    batch = task_of(config).random_batch(config, 2, (64, 96), labelled=True)
    return config, model, start(model, config, None), batch


def teachers_loss(model, batch):
    return model(**model.data_preprocessor(batch, True), mode="loss")["loss_teacher"]


def classifier(family):
    backbone = dict(tiny_backbone(family), _delete_=True)
    return "deit_small_imagenet", {"model.backbone": backbone}


HOST = "mmseg::fcn/fcn_r18-d8_4xb2-80k_cityscapes-512x1024.py"
MODELS = {
    "mask_rcnn": None,
    "detr": None,
    "pooling classifier": classifier("swin"),
    "token classifier": classifier("vit"),
    "host": (
        HOST,
        {
            "model.backbone": dict(stem_channels=4, base_channels=4),
            "model.decode_head.in_channels": 32,
            "model.auxiliary_head.in_channels": 16,
            "model.data_preprocessor.size": (64, 96),
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_backbone_of_any_task_learns_from_the_teacher(request, tiny_teacher, name):
    config, model, _, batch = taught(*MODELS[name] or [request.getfixturevalue(name)])
    with scope_of(config):
        teachers_loss(model, batch).backward()
    reached = {name for name, p in model.named_parameters() if p.grad is not None}
    wanted = {name for name, p in model.named_parameters() if p.requires_grad}
    assert reached == {name for name in wanted if name.startswith(("backbone.", "feature_distillation."))}
    assert model.state_dict().keys() == build_model(config).state_dict().keys()


def test_the_teacher_sees_the_same_colours_whatever_the_student_sees(upernet, tiny_teacher):
    seen = []
    for options in ({}, dict(bgr_to_rgb=False, mean=[1, 20, 300], std=[1, 2, 3]), dict(mean=None, std=None)):
        _, model, hook, batch = taught(upernet, {"model.data_preprocessor": options})
        hook.distillation.teach.__self__.patch_embed.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
        teachers_loss(model, batch)
    torch.testing.assert_close(seen[1:], [seen[0]] * 2, rtol=0, atol=1e-4)


@given(st.integers(8, 4000), st.floats(0.25, 4))
def test_the_teachers_work_is_bounded_and_keeps_the_shape(height, ratio):
    rows, columns = teacher_grid(height, width := round(height * ratio))
    assert 0.85 * FEWEST_PATCHES < rows * columns < 1.05 * MOST_PATCHES
    assert columns / rows == pytest.approx(width / height, rel=0.15)


@pytest.mark.parametrize(("kind", "backbone_rate"), [("AdamW", 5e-4), ("SGD", 1e-5)])
def test_only_the_backbones_adam_rate_is_raised(detr, tiny_teacher, kind, backbone_rate):
    config, model, hook, _ = taught(detr, {"optim_wrapper.optimizer.type": kind})
    optimizer = TrainStep(model, config.optim_wrapper, "fp32").optimizer
    hook.adjust_rates(optimizer)
    rates = {p: group["lr"] for group in optimizer.param_groups for p in group["params"]}
    assert rates.keys() == {p for p in model.parameters() if p.requires_grad}
    assert {rates[p] for p in model.transformer.parameters()} == {1e-4}
    assert [*{rates[p] for p in model.backbone.parameters() if p in rates}] == [pytest.approx(backbone_rate)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_teacher_does_not_make_the_host_wait(upernet, tiny_teacher, device):
    config, model, hook, batch = taught(upernet, device=device)
    step = TrainStep(model, config.optim_wrapper, "bf16")
    step([batch])
    batch = send(batch, torch.device(device))

    def work():
        hook.before_train_iter(SimpleNamespace(iter=1, max_iters=4), 0)
        assert "loss_teacher" in step([batch])

    assert not count_synchronisations(work, device)


def test_the_loss_compiles_whole(upernet, tiny_teacher):
    _, model, hook, batch = taught(upernet, {"model.backbone.drop_path_rate": 0.0})
    expected = teachers_loss(model, batch)
    hook.distillation.forward = torch.compile(hook.distillation.forward, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(teachers_loss(model, batch), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model.backbone.frozen_stages": 4}, "wholly frozen"),
        ({"load_from": "weights.pth"}, "both load_from"),
        ({"distil.when": "alway"}, "Did you mean always"),
        ({"distil.weight": 0}, "above 0"),
    ],
)
def test_what_cannot_be_taught_is_refused(upernet, tiny_teacher, options, cause):
    with pytest.raises(UserError, match=cause):
        taught(upernet, options)


def test_the_flag_asks_for_it_outright(published, server, tiny_teacher, tmp_path):
    assert "projectors" in train(published, tmp_path, "--pretrained", "distil", **SHORT)
    assert server.requests == []


def test_a_taught_model_can_be_sent_to_its_trial(upernet, tiny_teacher):
    _, model, _, batch = taught(upernet)
    work = Workload(model, training_loss, lambda: [batch], "fp32", True, False)
    sent = pickle.loads(pickle.dumps(work.copy()))
    for each in (work, sent):
        each.run()
    gradients = [[p.grad for p in each.model.feature_distillation.parameters()] for each in (work, sent)]
    assert gradients[0][0].any()
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_new_image_sizes_do_not_compile_the_teacher_again(upernet, tiny_teacher):
    torch.compiler.reset()
    config, model, *_ = taught(upernet)
    counter, versions = CompileCounterWithBackend("aot_eager"), []
    compile_method(model.feature_distillation, "forward", True, dynamic=True, backend=counter, fullgraph=True)
    for size in ((64, 96), (112, 64), (56, 136), (72, 88), (136, 56), (52, 156)):
        training_loss(model, task_of(config).random_batch(config, 2, size, labelled=True)).backward()
        versions.append(counter.frame_count)
    assert 0 < versions[1] == versions[-1]
