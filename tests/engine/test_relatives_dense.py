"""The dense configs of ViT, CPVT, MLP-Mixer, AlterNet and SASA, with tiny backbones, on real data."""

import math

import pytest
from tiny_backbones import TINY
from tiny_runs import history, train

from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in, set_data_root, set_pretrained
from densevit.configure.writing import write_config
from densevit.registry import MODELS

CONFIGS = [
    "deit_small_upernet_ade20k",
    "cpvt_small_upernet_ade20k",
    "dinov2_small_upernet_ade20k",
    "mixer_base_upernet_ade20k",
    "alternet_resnet50_upernet_ade20k",
    "vit_base_maskrcnn_coco",
    "cpvt_small_maskrcnn_coco",
    "dinov2_small_maskrcnn_coco",
    "alternet_resnet50_maskrcnn_coco",
    "sasa_resnet50_retinanet_coco",
    "sasa_resnet50_full_retinanet_coco",
]


def shrink(model, family):
    """Scales every input width that comes from the backbone."""
    full = MODELS.build(model.backbone).out_channels
    model.backbone.arch = TINY[family] | (dict(patch=16) if "patch" in TINY[family] else {})
    narrow = dict(zip(full, MODELS.build(model.backbone).out_channels, strict=True))
    for part in dicts_in([model.get(name) for name in ("neck", "decode_head", "auxiliary_head")]):
        if "in_channels" in part:
            widths = part["in_channels"]
            part["in_channels"] = narrow[widths] if isinstance(widths, int) else [narrow[w] for w in widths]
        if "channels" in part:
            part["channels"] = 8


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_trains_and_validates(name, shared, tmp_path):
    config = load_config(name)
    set_pretrained(config, "none")
    set_data_root(config, shared / "data" / ("coco" if name.endswith("coco") else "ade"))
    shrink(config.model, name.partition("_")[0])
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.num_workers, loader.dataset.indices = 0, 2
        if name.endswith("coco"):
            steps = [
                step for step in loader.dataset.pipeline if step.type.startswith(("densevit", "Load", "Pack"))
            ]
            loader.dataset.pipeline = [
                *steps[:-1],
                dict(type="Resize", scale=(150, 100), keep_ratio=True),
                steps[-1],
            ]
    config.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1, val_interval=1)
    config.param_scheduler, config.auto_scale_lr.base_batch_size = None, 2
    write_config(config, tmp_path / "tiny.py")
    train(tmp_path / "tiny.py", tmp_path)
    assert math.isfinite(history(tmp_path)["train"][-1]["loss"])
    assert any("mIoU" in key or "mAP" in key for key in history(tmp_path)["val"][-1])
