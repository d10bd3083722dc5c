"""Tiny configs on generated data, and helpers that run the commands on them."""

import json
from pathlib import Path

import torch

from densevit import cli
from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root, set_pretrained
from densevit.configure.writing import write_config
from densevit.data.scenes import CLASSES, write_scenes

SEGMENTATION = {
    "model.backbone.arch": dict(
        _delete_=True, widths=(8, 8, 8, 8), depths=(1, 1, 1, 1), paths=(1, 1, 1, 1), mlp_ratio=1
    ),
    "model.data_preprocessor.size": (48, 48),
    "model.decode_head": dict(in_channels=[8] * 4, channels=8, pool_scales=(1, 2), num_classes=len(CLASSES)),
    "model.auxiliary_head": dict(in_channels=8, channels=8, num_classes=len(CLASSES)),
    "optim_wrapper.optimizer.lr": 1e-2,
    "param_scheduler": [
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=3),
        dict(type="PolyLR", by_epoch=False, begin=3, end=40),
    ],
    "train_cfg": dict(max_iters=4, val_interval=100),
}


def segmentation_config(folder):
    """MPViT UperNet with dropout and augmentation, on 6 + 3 scenes. A step is 2 passes of 2 images."""
    config = load_config("mpvit_upernet_ade20k", SEGMENTATION)
    for split in ("train", "val", "test"):
        dataset = config[f"{split}_dataloader"].dataset
        dataset.metainfo = dict(classes=list(CLASSES))
        dataset.pipeline = [step for step in dataset.pipeline if "Resize" not in step["type"]]
    config.train_dataloader.dataset.pipeline[2]["crop_size"] = (48, 48)
    return _written(config, folder, write_scenes(Path(folder, "data"), train=6, val=3, size=(64, 56)))


def _written(config, folder, data):
    set_data_root(config, data)
    set_pretrained(config, "none")
    config.auto_scale_lr.base_batch_size = 4
    config.randomness = dict(seed=0)
    for split in ("train", "val", "test"):
        config[f"{split}_dataloader"].num_workers = 0
    write_config(config, Path(folder, "tiny.py"))
    return Path(folder, "tiny.py")


def arguments(command, config, work, *flags, **options):
    """`options` are config keys, with __ for a dot."""
    pairs = [f"{key.replace('__', '.')}={value}" for key, value in options.items()]
    words = [command, config, *flags, "--work-dir", work, "--device", "cpu"]
    return [str(word) for word in words] + (["--cfg-options", *pairs] if pairs else [])


def train(config, work, *flags, **options):
    """Returns the newest checkpoint's content."""
    cli.main(arguments("train", config, work, *flags, **options))
    return newest(work)


def score(config, work, weights, *flags, **options):
    cli.main(arguments("test", config, work, weights, *flags, **options))
    return json.loads(Path(work, "metrics.json").read_text())


def newest(work):
    return torch.load(Path(work, "last_checkpoint").read_text(), weights_only=True)


def history(work):
    return json.loads(Path(work, "history.json").read_text())


def names_in(work):
    return sorted(path.name for path in Path(work).glob("*.pth"))


def assert_same_run(one, other):
    """Bit for bit."""
    assert one["meta"]["iter"] == other["meta"]["iter"]
    torch.testing.assert_close(one["state_dict"], other["state_dict"], rtol=0, atol=0)
    torch.testing.assert_close(one["optimizer"]["state"], other["optimizer"]["state"], rtol=0, atol=0)
