"""Small data sets of pictures with a red block and a blue one, and what `init` makes of a folder."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from labelled import init, photo, save, split_of

from densevit import cli
from densevit.configure.loading import load_config

SEGMENTOR, DETECTOR, CLASSIFIER = "mpvit_upernet_ade20k", "mpvit_maskrcnn_coco", "deit_small_imagenet"
WIDTH, HEIGHT = 80, 64


def scene(seed):
    """The picture, its labels, and each block's name with its x, y, width and height."""
    random = np.random.default_rng(seed)
    picture = np.array(photo((WIDTH, HEIGHT), seed)) // 2 + random.integers(
        0, 12, (HEIGHT, WIDTH, 3), np.uint8
    )
    labels, blocks = np.zeros((HEIGHT, WIDTH), np.uint8), {}
    for label, (name, colour) in enumerate(dict(red=(230, 20, 20), blue=(20, 20, 230)).items(), 1):
        x, y, w, h = random.integers((2, 2, 12, 12), (14, 30, 24, 30)).tolist()
        x += 40 * (label - 1)
        picture[y : y + h, x : x + w], labels[y : y + h, x : x + w], blocks[name] = (
            colour,
            label,
            (x, y, w, h),
        )
    return picture, labels, blocks


def write(text, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text, "utf-8")


def write_scenes(root, seeds, image="images/{}.png", mask="masks/{}.png", change=lambda labels: labels):
    for seed in seeds:
        picture, labels, _ = scene(seed)
        save(picture, root / image.format(seed))
        save(change(labels), root / mask.format(seed))


def infos(config, *splits):
    datasets = [split_of(config, split) for split in splits or ("train", "val")]
    return [dataset.get_data_info(index) for dataset in datasets for index in range(len(dataset))]


def stems(config, *splits):
    return sorted(Path(info["img_path"]).stem for info in infos(config, *splits))


def label_maps(config):
    """Of the training and validation images, by the last number in the image's path."""
    datasets = [
        split_of(config, split, pipeline=[dict(type="densevit.LoadMask")]) for split in ("train", "val")
    ]
    samples = [dataset[index] for dataset in datasets for index in range(len(dataset))]
    return {int(re.findall(r"\d+", sample["img_path"])[-1]): sample["gt_seg_map"] for sample in samples}


def asked(start, root, *flags):
    """The message with which `init` asks, and the config that each of its commands then writes."""
    with pytest.raises(SystemExit, match="Run the command for the one that you mean") as stop:
        init(start, root, *flags)
    configs = []
    for command in re.findall(r"^ +densevit (init .*)", str(stop.value), re.MULTILINE):
        words = shlex.split(command)
        cli.main(words)
        configs.append(load_config(words[-1]))
        Path(words[-1]).unlink()
    return str(stop.value), configs
