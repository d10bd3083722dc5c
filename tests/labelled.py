"""Small folders of labelled data, and ways to read them as `train` does."""

import json
from pathlib import Path

import numpy as np
from mmengine.registry import DATASETS, DefaultScope
from PIL import Image

from densevit import cli
from densevit.configure.loading import load_config
from densevit.configure.overrides import datasets_in

WIDTH, HEIGHT = 48, 32


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)
    return path


def photo(size=(WIDTH, HEIGHT), seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


def orientation(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return exif


def bands(values, dtype=np.uint8):
    """A mask with one upright band for each value or colour."""
    row = np.array(values, dtype)[np.arange(WIDTH) * len(values) // WIDTH]
    return np.repeat(row[None], HEIGHT, axis=0)


def write_pairs(root, mask, images="images/train", masks="masks/train", count=3, suffix=""):
    for number in range(count):
        save(photo(seed=[number, *images.encode()]), Path(root, images, f"{number}.jpg"))
        save(mask, Path(root, masks, f"{number}{suffix}.png"))


def square(x, y, side=8):
    return dict(bbox=[x, y, side, side], segmentation=[[x, y, x + side, y, x + side, y + side, x, y + side]])


def coco(categories=((1, "cat"), (2, "dog")), count=3, name="{}.jpg"):
    """Each image has a square of each category, the n-th at x = 2 + 10 n."""
    images = [dict(id=n + 1, file_name=name.format(n), width=WIDTH, height=HEIGHT) for n in range(count)]
    annotations = [
        dict(square(2 + 10 * place, 4), image_id=image["id"], category_id=key, area=64, iscrowd=0)
        for image in images
        for place, (key, _) in enumerate(categories)
    ]
    for number, annotation in enumerate(annotations):
        annotation["id"] = number + 1
    return dict(
        images=images, annotations=annotations, categories=[dict(id=k, name=n) for k, n in categories]
    )


def write_coco(root, content, file="train.json", folder="train", encoding="utf-8"):
    for number in range(len(content["images"])):
        save(photo(seed=[number, *folder.encode()]), Path(root, folder, f"{number}.jpg"))
    Path(root, file).parent.mkdir(parents=True, exist_ok=True)
    Path(root, file).write_text(json.dumps(content, ensure_ascii=False), encoding)


def build(scope, **options):
    with DefaultScope.overwrite_default_scope(scope):
        return DATASETS.build(options)


def init(start, root, *flags):
    """The config that `densevit init` writes for a folder, read back from its file."""
    out = Path(root).with_name(f"{Path(root).name}_config.py")
    cli.main(["init", str(start), "--data-root", str(root), "--out", str(out), *flags])
    return load_config(out)


def split_of(config, name, **changes):
    return build(config.default_scope, **dict(datasets_in(config[f"{name}_dataloader"])[0], **changes))


def named_boxes(dataset, index=0):
    """The class name at each x."""
    return {i["bbox"][0]: dataset.classes[i["bbox_label"]] for i in dataset.get_data_info(index)["instances"]}


def perfect_scores(dataset, **options):
    """The COCO scores of predicting exactly what training is shown."""
    import torch

    from densevit import CocoMetric

    metric = CocoMetric(**options)
    metric.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        predicted = dict(
            bboxes=torch.tensor([i["bbox"] for i in info["instances"]], dtype=torch.float32).reshape(-1, 4),
            labels=torch.tensor([i["bbox_label"] for i in info["instances"]], dtype=torch.long),
            scores=torch.linspace(0.9, 0.5, len(info["instances"])),
        )
        metric.process(
            None, [dict(info, ori_shape=(info["height"], info["width"]), pred_instances=predicted)]
        )
    return metric.evaluate(len(dataset))
