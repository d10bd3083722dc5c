import json
from statistics import fmean

import numpy as np
import pytest
import torch
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS, DefaultScope

from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root
from densevit.configure.writing import write_config
from densevit.models.build import build_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def test_headline_loss_curve_follows_the_one_from_mmsegs_heads(shared):
    """Twenty steps at the recipe's learning rate, on small crops of ADE20K."""
    quiet = {"model.backbone.drop_path_rate": 0.0, "model.data_preprocessor.size": (128, 128)}
    quiet |= {"model.decode_head.dropout_ratio": 0.0, "model.auxiliary_head.dropout_ratio": 0.0}
    stock = {"model.decode_head.type": "UPerHead", "model.auxiliary_head.type": "FCNHead"}
    config = load_config("mpvit_upernet_ade20k", quiet)
    ours, theirs = build_model(config), build_model(load_config("mpvit_upernet_ade20k", quiet | stock))
    theirs.decode_head.init_weights()
    theirs.auxiliary_head.init_weights()
    ours.load_state_dict(theirs.state_dict())

    set_data_root(config, shared / "data" / "ade")
    next(step for step in config.train_dataloader.dataset.pipeline if "crop_size" in step).crop_size = 128
    with DefaultScope.overwrite_default_scope("mmseg"):
        dataset = DATASETS.build(config.train_dataloader.dataset)
    np.random.seed(0)
    batches = [
        pseudo_collate([dataset[(4 * step + i) % len(dataset)] for i in range(4)]) for step in range(19)
    ]
    batches.append(batches[0])  # losses compare only on the same crops, whose ignored pixels cost nothing

    curves = []
    for model in (ours, theirs):
        optimiser, curve = torch.optim.AdamW(model.parameters(), 6e-5), []
        for batch in batches:
            loss, _ = model.parse_losses(model(**model.data_preprocessor(batch, True), mode="loss"))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            curve.append(loss.item())
        curves.append(curve)

    assert curves[0] == pytest.approx(curves[1], rel=1e-3)
    assert curves[0][-1] < curves[0][0]


def camvid_config(shared, steps):
    """MPViT-T under narrow heads, from random weights, on four 192x192 crops a step."""
    root = shared / "data" / "camvid"
    load = [dict(type="densevit.LoadImage"), dict(type="densevit.LoadMask")]
    augment = [dict(type="RandomCrop", crop_size=(192, 192)), dict(type="RandomFlip", prob=0.5)]

    def dataset(split, transforms):
        return dict(
            data_root=str(root),
            data_prefix=dict(img_path=f"images/{split}", seg_map_path=f"annotations/{split}"),
            metainfo=dict(classes=(root / "classes.txt").read_text().split()[:11]),
            reduce_zero_label=False,
            ignored_values=[11],
            pipeline=[*load, *transforms, dict(type="PackSegInputs")],
        )

    recipe = {
        "model.backbone": dict(arch="tiny", drop_path_rate=0.0, init_cfg=None),
        "model.data_preprocessor.size": (192, 192),
        "model.decode_head": dict(in_channels=[96, 176, 216, 216], channels=64, num_classes=11),
        "model.auxiliary_head": dict(in_channels=216, channels=64, num_classes=11),
        "train_dataloader": dict(batch_size=4, num_workers=0, dataset=dataset("train", augment)),
        "val_dataloader.dataset": dataset("val", []),
        "test_dataloader.dataset": dataset("val", []),
        "optim_wrapper.optimizer.lr": 2e-3,
        "param_scheduler": [
            dict(type="LinearLR", start_factor=1 / 30, by_epoch=False, end=30),
            dict(type="PolyLR", power=1.0, by_epoch=False, begin=30, end=steps),
        ],
        "train_cfg": dict(max_iters=steps, val_interval=steps),
        "auto_scale_lr.base_batch_size": 4,
        "randomness": dict(seed=0),
    }
    return load_config("mpvit_upernet_ade20k", recipe)


def final_miou(config, work, *flags):
    work.mkdir(exist_ok=True)
    write_config(config, work / "camvid.py")
    main(["train", str(work / "camvid.py"), "--work-dir", str(work), *flags])
    return json.loads((work / "history.json").read_text())["val"][-1]["mIoU"]


def test_mpvit_tiny_learns_camvid_from_scratch(shared, tmp_path):
    assert final_miou(camvid_config(shared, 500), tmp_path) >= 21


def test_the_teacher_gains_five_points_on_camvid(shared, tmp_path):
    """Both starts have the same steps and rates. It takes 40 minutes on one core."""
    config = camvid_config(shared, 900)
    config.optim_wrapper.paramwise_cfg = dict(custom_keys=dict(_head=dict(lr_mult=10.0)))

    def mean_miou(start):
        flags = ["--pretrained", start, "--precision", "bf16", "--cfg-options"]
        return fmean(
            final_miou(config, tmp_path / f"{start}_{seed}", *flags, f"randomness.seed={seed}")
            for seed in (0, 1)
        )

    assert mean_miou("distil") >= mean_miou("none") + 5
