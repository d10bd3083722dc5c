"""A tiny checkpoint of each kind of model that exports, on generated data."""

from functools import partial

import numpy as np
import torch
from PIL import Image
from tiny_classifiers import CLASSES, classifier_config, tiny_backbone, write_patterns
from tiny_detectors import tiny_config
from tiny_detr import randomise
from tiny_light import options
from tiny_rfdetr import BACKBONE, MODEL
from tiny_runs import detr_config, mask_rcnn_config, segmentation_config

from densevit.checkpoints.normalisation import normalisation_of
from densevit.configure.loading import load_config
from densevit.configure.parts import class_counts
from densevit.configure.writing import config_text
from densevit.models.build import build_model


def retinanet(folder):
    config = load_config(detr_config(folder))
    options = {"model.bbox_head.stacked_convs": 1, "model.test_cfg": dict(nms_pre=60, max_per_img=20)}
    config.model = tiny_config("mpvit_small_retinanet_coco", options).model
    config.model.bbox_head.num_classes = 2
    return config


def mask_rcnn(folder):
    """In a narrower box head all units can be off, and then scores tie."""
    return load_config(mask_rcnn_config(folder), {"model.roi_head.bbox_head.fc_out_channels": 32})


def rfdetr(folder):
    config = load_config(detr_config(folder))
    config.model = dict(
        MODEL, num_classes=2, mask_head=True, data_preprocessor=config.model.data_preprocessor
    )
    config.model.backbone = dict(BACKBONE, arch=dict(BACKBONE["arch"], depth=4))
    config.test_dataloader.dataset.pipeline[1].update(scale=(64, 48), keep_ratio=False)
    return config


def light(task, data, folder):
    """The model of `densevit train` for a task, on the data of another tiny config."""
    config = load_config(data(folder))
    config.model = load_config(task, options(task)).model
    for part, key, _ in class_counts(config):
        part[key] = len(config.test_dataloader.dataset.metainfo.classes)
    return config


def classifier(folder):
    data = write_patterns(folder / "data", train=2, val=2)
    return classifier_config(folder / "tiny.py", data, tiny_backbone("vit"))


KINDS = dict(
    upernet=segmentation_config,
    detr=detr_config,
    mask_rcnn=mask_rcnn,
    retinanet=retinanet,
    rfdetr=rfdetr,
    light_segmentor=partial(light, "segmentation", segmentation_config),
    light_detector=partial(light, "detection", mask_rcnn_config),
    classifier=classifier,
)


def checkpoint(kind, folder, changes=None, **meta):
    """Random weights, in a file that says what model it is."""
    config = load_config(KINDS[kind](folder), changes)
    torch.manual_seed(0)
    model = randomise(build_model(config))
    for name, weight in model.state_dict().items():
        if name.endswith(("_reg.weight", "_cls.weight")):
            weight *= 0.2  # saturated scores would tie
    path = folder / "weights.pth"
    if kind == "classifier":
        meta.update(dataset_meta=dict(classes=CLASSES))
    meta.update(cfg=config_text(config), normalisation=normalisation_of(model))
    torch.save(dict(state_dict=model.state_dict(), meta=meta), path)
    return path


def photo(height, width):
    """Patches of colour under noise, without which scores would tie."""
    random = np.random.default_rng(0)
    colours = Image.fromarray(random.integers(0, 200, (4, 4, 3), dtype=np.uint8)).resize((width, height))
    return np.array(colours) + random.integers(0, 50, (height, width, 3), dtype=np.uint8)
