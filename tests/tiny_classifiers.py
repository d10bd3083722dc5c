"""A small generated classification task, configs for it, and a comparison of whole classifiers."""

from pathlib import Path

import numpy as np
import torch
from comparing import assert_same_function
from PIL import Image
from tiny_backbones import FAMILIES, TINY

from densevit.checkpoints.filling import match_state
from densevit.configure.loading import load_config
from densevit.configure.overrides import set_data_root
from densevit.configure.writing import write_config

CLASSES = ("checks", "columns", "rows")


def write_patterns(root, train=8, val=4, side=32, seed=0):
    """Stripes and checks in random colours, under noise. Counts are for each class."""
    random = np.random.default_rng(seed)
    y, x = np.indices((side, side))
    for split, count in (("train", train), ("val", val)):
        for name in CLASSES:
            Path(root, split, name).mkdir(parents=True)
            for index in range(count):
                lit = dict(checks=x + y, columns=x, rows=y)[name] % 2
                colours = np.stack([random.integers(0, 90, 3), random.integers(165, 255, 3)])
                pixels = (colours[lit] + random.normal(0, 12, (side, side, 3))).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(Path(root, split, name, f"{index}.png"))
    return Path(root)


def tiny_backbone(family, **options):
    size = dict(image_size=32) if family in ("vit", "deit", "mixer") else {}
    return {"type": f"densevit.{FAMILIES[family].__name__}", "arch": TINY[family], **size, **options}


def classifier_config(path, data, backbone, epochs=2, batch=8, augment=True, **model):
    """DeiT's recipe, shortened."""
    config = load_config("deit_small_imagenet")
    config.model.update(backbone=None, num_classes=len(CLASSES), **model)
    config.model.backbone = backbone
    set_data_root(config, data)
    for split in ("train", "val", "test"):
        config[f"{split}_dataloader"].update(num_workers=0, batch_size=batch)
        config[f"{split}_dataloader"].dataset.pipeline[1].update(
            size=32, **{} if split == "train" else dict(crop=None)
        )
    if not augment:
        config.train_dataloader.dataset.pipeline[1].update(padding=0, flip=0, rand_augment=None)
        config.train_dataloader.sampler.repeats = 1
        config.model.data_preprocessor.update(erasing=0, mixup=0, cutmix=0)
    config.optim_wrapper.optimizer.lr = 5e-3
    config.param_scheduler[0].end = 1
    config.train_cfg.update(max_epochs=epochs, val_interval=epochs)
    config.auto_scale_lr.base_batch_size = batch
    config.randomness = dict(seed=0)
    write_config(config, path)
    return path


def assert_same_classifier(ours, peer, state=None, size=(32, 32), run_peer=None):
    """Loads the peer's weights, or `state`, and compares logits and all gradients."""
    parts = torch.nn.ModuleDict(dict(ours.named_children()))
    parts.convert_weights = lambda state: match_state(ours, state).given
    ours.load_state_dict(parts.convert_weights(state or peer.state_dict()))
    assert_same_function(parts, peer, size, run_peer, ours)
