"""mmseg's own configs, as `init --backbone` writes them."""

import collections
import json
from pathlib import Path

import mmseg
import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from tiny_backbones import FAMILIES, TINY

import densevit
from densevit.adapt import backbone_swap
from densevit.adapt.backbone_swap import swap_backbone
from densevit.adapt.probing import build_on_meta, output_levels
from densevit.configure.loading import load_config
from densevit.data.scenes import write_scenes
from densevit.engine.hardware.device import to_device
from densevit.engine.optimizer import build_optimizer
from densevit.errors import UserError
from densevit.models.build import build_model
from densevit.tasks import task_of
from densevit.trained.vetting import vetted_config

SIZE = (64, 96)
PSPNET = "mmseg::pspnet/pspnet_r50-d8_4xb4-80k_ade20k-512x512.py"
DEEPLAB = "mmseg::deeplabv3plus/deeplabv3plus_r50-d8_4xb4-80k_ade20k-512x512.py"
OCRNET = "mmseg::ocrnet/ocrnet_r101-d8_4xb2-40k_cityscapes-512x1024.py"


@pytest.fixture(autouse=True)
def tiny_names(monkeypatch):
    for name, family in FAMILIES.items():
        monkeypatch.setattr(family, "archs", {**family.archs, "test": family.sizes(TINY[name])})


def batch(config):
    random = np.random.default_rng(0)
    samples = [task_of(config).random_labels(random, SIZE, 2) for _ in range(2)]
    for sample in samples:
        sample.set_metainfo(dict(ori_shape=SIZE, img_shape=SIZE))
    bands = config.model.backbone.get("in_channels", 3)
    images = [torch.randint(256, (bands, *SIZE), dtype=torch.uint8) for _ in samples]
    return dict(inputs=images, data_samples=samples)


def with_small_crops(config):
    for owner in (config, config.get("model", {})):
        if (owner.get("data_preprocessor") or {}).get("size"):
            owner["data_preprocessor"]["size"] = SIZE
    return config


def train_and_predict(config):
    """One step from random weights. Returns the backbone's and neck's weights that it did not reach."""
    config.model.backbone.init_cfg = None
    task_of(config).mend(config)  # as every command does
    model = to_device(build_model(config), torch.device("cpu"))
    model.init_weights()
    before = [weight.detach().clone() for weight in model.backbone.parameters()]
    with DefaultScope.overwrite_default_scope("mmseg"):
        wrapper = build_optimizer(model, config.optim_wrapper)
        assert model.train_step(batch(config), wrapper)["loss"].isfinite()
        with torch.no_grad():
            assert model.eval().test_step(batch(config))[0].pred_sem_seg.shape == SIZE
    assert not all(map(torch.equal, before, model.backbone.parameters()))
    assert all(weight.requires_grad for weight in model.backbone.parameters())
    return [
        name
        for name, weight in model.named_parameters()
        if name.startswith(("backbone", "neck")) and weight not in wrapper.optimizer.state
    ]


@pytest.mark.parametrize(
    ("source", "family", "has_idle_weights"),
    [
        (PSPNET, "swin", True),
        (PSPNET, "mpvit", False),
        (DEEPLAB, "swin", False),
        (OCRNET, "vit", True),
        ("mmseg::dmnet/dmnet_r50-d8_4xb4-80k_ade20k-512x512.py", "pvtv2", False),
        ("mmseg::upernet/upernet_r18_4xb4-80k_ade20k-512x512.py", "swin", False),  # it states no padding
        ("mmseg::swin/swin-tiny-patch4-window7_upernet_1xb8-20k_levir-256x256.py", "swin", False),  # 6 bands
        ("mmseg::hrnet/fcn_hr18s_4xb4-80k_ade20k-512x512.py", "swin", False),
    ],
    ids=lambda value: Path(str(value)).stem,
)
def test_trains_and_tells_ddp_of_idle_weights(source, family, has_idle_weights):
    config = with_small_crops(load_config(source))
    swap_backbone(config, f"{family}_test")
    assert bool(train_and_predict(config)) == config.get("find_unused_parameters", False) == has_idle_weights


@pytest.mark.parametrize(
    ("source", "levels"),
    [
        (DEEPLAB, [(96, 4), (192, 8), (576, 8), (1344, 8)]),
        (
            "mmseg::fcn/fcn-d6_r50-d16_4xb2-40k_cityscapes-512x1024.py",
            [(96, 4), (192, 8), (384, 16), (1152, 16)],
        ),
        ("mmseg::segmenter/segmenter_vit-t_mask_8xb1-160k_ade20k-512x512.py", [(1152, 16)]),
    ],
    ids=["d8", "d16", "one map"],
)
def test_heads_keep_their_strides_and_read_the_last_stage(source, levels):
    config = load_config(source)
    swap_backbone(config, "swin_tiny")
    backbone, neck = (build_on_meta(config.model[part], "mmseg") for part in ("backbone", "neck"))
    assert output_levels(neck, output_levels(backbone)) == levels
    assert config.model.decode_head.in_channels == levels[-1][0]


def test_a_second_swap_replaces_the_neck():
    direct, twice = load_config(DEEPLAB), load_config(DEEPLAB)
    swap_backbone(direct, "swin_tiny")
    for name in ("pvt_tiny", "vit_base", "swin_tiny"):
        swap_backbone(twice, name)
    for part in ("backbone", "neck", "decode_head", "auxiliary_head"):
        assert twice.model[part] == direct.model[part]
    head = direct.model.decode_head
    assert (head.dilations, head.c1_in_channels) == ((1, 12, 24, 36), 96)
    assert (direct.model.auxiliary_head.in_index, direct.model.auxiliary_head.in_channels) == (2, 576)


def test_a_cascade_runs_in_a_stock_runner_and_its_checkpoint_stands_alone(tmp_path):
    root = write_scenes(tmp_path / "scenes", train=2, val=1, size=SIZE[::-1])
    config = load_config(PSPNET)  # for its data set
    config.model = with_small_crops(load_config(OCRNET)).model
    for head in config.model.decode_head:
        head.num_classes = 150
    config = load_config(densevit.init(config, tmp_path / "my.py", backbone="swin_test"))
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.update(num_workers=0, persistent_workers=False)
        loader.dataset.data_root = str(root)
        loader.dataset.pipeline = [s for s in loader.dataset.pipeline if "Resize" not in s.type]
    config.test_dataloader = config.val_dataloader
    config.train_cfg.update(max_iters=2, val_interval=2)
    config.update(work_dir=str(tmp_path / "run"), log_level="ERROR")
    runner = Runner.from_cfg(config)
    runner.train()
    sample = runner.val_dataloader.dataset[0]
    with torch.no_grad():
        [expected] = runner.model.eval().test_step({key: [value] for key, value in sample.items()})
    found = densevit.Predictor(tmp_path / "run" / "iter_2.pth")(expected.img_path)
    assert (found.labels == expected.pred_sem_seg.data[0].numpy()).mean() > 0.99


def what_trains(config):
    """Many configs differ only in their data, their schedule or the depth of their backbone."""
    return repr([config.get(key) for key in ("model", "optim_wrapper", "find_unused_parameters")])


def survey(sources, backbone, folder):
    """Yields each config's name, its outcome and the reason."""
    by_original, by_written = {}, {}

    def outcome(original):
        try:
            written = load_config(
                densevit.init(original, folder / f"{len(by_original)}.py", backbone=backbone)
            )
        except UserError as error:
            return "refused", str(error)
        if (key := what_trains(written)) not in by_written:
            try:
                vetted_config(written.to_dict(), "its checkpoint", with_data=False)
                idle = train_and_predict(written)
                assert not idle or written.get("find_unused_parameters"), f"DDP would wait for {idle}"
                by_written[key] = "steps", ""
            except Exception as error:
                by_written[key] = "fails", repr(error)
        return by_written[key]

    for source in sources:
        try:
            config = with_small_crops(load_config(source))
        except UserError as error:
            yield source, ("unreadable", str(error))
            continue
        if (key := what_trains(config)) not in by_original:
            by_original[key] = outcome(config)
        yield source, by_original[key]


@pytest.mark.slow
def test_four_in_five_take_a_training_step(tmp_path, capsys, monkeypatch):
    """The counts in docs/openmmlab.md come from this test."""
    probe, probed = backbone_swap._old_levels, {}

    def probe_once(model, *others):  # hundreds of configs share a ResNet
        key = repr([model["backbone"], others])
        return probed.get(key) or probed.setdefault(key, probe(model, *others))

    monkeypatch.setattr(backbone_swap, "_old_levels", probe_once)
    root = Path(mmseg.__file__).parent / ".mim" / "configs"
    paths = [path.relative_to(root) for path in sorted(root.glob("[a-z]*/*.py"))]
    outcomes = dict(survey([f"mmseg::{path.as_posix()}" for path in paths], "pvtv2_b0", tmp_path))
    (tmp_path / "outcomes.json").write_text(json.dumps(outcomes, indent=1))
    counts = collections.Counter(kind for kind, _ in outcomes.values())
    with capsys.disabled():
        print(f"\n{dict(counts)}; each config's outcome is in {tmp_path / 'outcomes.json'}")
    assert not {source: reason for source, (kind, reason) in outcomes.items() if kind == "fails"}
    assert counts["steps"] >= 0.8 * len(outcomes)
