"""Tiny configs on generated data, and helpers that run the commands on them."""

import json
from itertools import chain, islice, repeat
from pathlib import Path
from random import Random

import torch
from mmengine.registry import DefaultScope
from mmengine.runner import Runner
from PIL import Image
from tiny_backbones import TINY
from tiny_detr import TRANSFORMER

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


def mask_rcnn_config(folder):
    options = {
        "model.backbone.arch": dict(TINY["swin"], _delete_=True),
        "model.neck": dict(in_channels=[8, 16, 32, 64], out_channels=8),
        "model.rpn_head": dict(in_channels=8, feat_channels=8),
        "model.roi_head": dict(
            bbox_roi_extractor=dict(out_channels=8),
            mask_roi_extractor=dict(out_channels=8),
            bbox_head=dict(in_channels=8, fc_out_channels=8, num_classes=2),
            mask_head=dict(in_channels=8, conv_out_channels=8, num_convs=1, num_classes=2),
        ),
        "model.train_cfg": dict(rpn_proposal=dict(max_per_img=30), rcnn=dict(sampler=dict(num=16))),
        "model.test_cfg.rpn.max_per_img": 30,
    }
    return _detection(load_config("swin_maskrcnn_coco", options), folder, masks=True)


def detr_config(folder):
    options = {
        "model.num_classes": 2,
        "model.backbone.arch": dict(depths=(1, 1, 1, 1), width=4, _delete_=True),
        "model.transformer": dict(TRANSFORMER, dropout=0.1, decoder_layers=2, num_queries=8),
    }
    return _detection(load_config("detr_r50_coco", options), folder, masks=False)


def _detection(config, folder, masks):
    """2 epochs of 3 steps, on 10 + 3 images of two shapes."""
    for split in ("train", "val", "test"):
        dataset = config[f"{split}_dataloader"].dataset
        dataset.metainfo = dict(classes=["cat", "dog"])
        dataset.pipeline = [
            dataset.pipeline[0],
            *[dict(type="LoadAnnotations", with_mask=masks)] * (split == "train"),
            dict(type="Resize", scale=(80, 64), keep_ratio=True),
            *[dict(type="RandomFlip", prob=0.5)] * (split == "train"),
            dataset.pipeline[-1],
        ]
    config.train_cfg.max_epochs = 2
    config.param_scheduler = [
        dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=5),
        dict(type="MultiStepLR", milestones=[1], by_epoch=True),
    ]
    return _written(config, folder, write_rectangles(Path(folder, "data"), train=10, val=3))


def write_rectangles(root, **counts):
    """COCO's layout. Each image has a red cat and one or two green dogs."""
    random = Random(0)
    (root / "annotations").mkdir(parents=True)
    for split, count in counts.items():
        (root / f"{split}2017").mkdir()
        images, objects = [], []
        for index in range(count):
            width, height = (80, 64) if index % 3 else (64, 80)
            image = Image.effect_mandelbrot((width, height), (-2, -1, 1, 1), 20 + index).convert("RGB")
            for category in (1, 2, 2)[: 2 + index % 2]:
                x, y, w, h = (random.randint(*limits) for limits in [(0, 30), (0, 30), (20, 32), (20, 32)])
                image.paste(("red", "green")[category - 1], (x, y, x + w, y + h))
                shape = dict(bbox=[x, y, w, h], segmentation=[[x, y, x + w, y, x + w, y + h, x, y + h]])
                objects.append(
                    dict(
                        shape,
                        id=len(objects) + 1,
                        image_id=index,
                        category_id=category,
                        area=w * h,
                        iscrowd=0,
                    )
                )
            image.save(root / f"{split}2017" / f"{index}.png")
            images.append(dict(id=index, file_name=f"{index}.png", width=width, height=height))
        categories = [dict(id=1, name="cat"), dict(id=2, name="dog")]
        content = dict(info={}, images=images, annotations=objects, categories=categories)
        (root / "annotations" / f"instances_{split}2017.json").write_text(json.dumps(content))
    return root


def _written(config, folder, data):
    set_data_root(config, data)
    set_pretrained(config, "none")
    config.auto_scale_lr.base_batch_size = 4
    config.randomness = dict(seed=0)
    for split in ("train", "val", "test"):
        config[f"{split}_dataloader"].update(num_workers=0, persistent_workers=False)
    write_config(config, Path(folder, "tiny.py"))
    return Path(folder, "tiny.py")


def first_batches(config, count, split="train"):
    with DefaultScope.overwrite_default_scope(config.default_scope):
        loader = Runner.build_dataloader(config[f"{split}_dataloader"], seed=0)
    return list(islice(chain.from_iterable(repeat(loader)), count))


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
