"""Shipped detectors made tiny, their stock mmdet twins, and batches for them."""

from copy import deepcopy
from itertools import cycle

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData

from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.models.build import build_model

WIDTH, CLASSES = 8, 3


def tiny_config(name="mpvit_maskrcnn_coco", options=None):
    config = load_config(name, options)
    for part in dicts_in(config.model):
        widths = ("in_channels", "out_channels", "feat_channels", "conv_out_channels", "fc_out_channels")
        part.update({key: WIDTH for key in widths if key in part})
        if "num_classes" in part:
            part["num_classes"] = CLASSES
    stages = config.model.backbone.get("out_indices", (0, 1, 2, 3))
    config.model.backbone = dict(
        type="ResNet", depth=18, stem_channels=4, base_channels=4, out_indices=stages
    )
    config.model.neck.in_channels = [4 * 2**stage for stage in stages]
    return config


def twins(config):
    """Our model and mmdet's, with the same weights, none of them zero."""
    ours = build_model(config)
    stock = config.copy()
    stock.model = deepcopy(config.model)
    for part in dicts_in(stock.model):
        part.pop("divisor_momentum", None)
        if "type" in part:
            part["type"] = part["type"].removeprefix("densevit.")
    stock = build_model(stock)
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            if parameter.ndim > 1:
                gain = 0.2 if "_reg" in name or "_cls" in name else 1.1  # saturated scores would tie
                parameter.normal_(std=gain * parameter[0].numel() ** -0.5)
            else:
                parameter.normal_(mean=name.endswith("weight"), std=0.1)
    stock.load_state_dict({key: value for key, value in ours.state_dict().items() if "divisor" not in key})
    return ours, stock


def batch(counts, sizes=((150, 203), (181, 97))):
    """Images of different sizes with so many elliptic objects, the same at each call."""
    random = np.random.default_rng(0)
    inputs, samples = [], []
    for count, (height, width) in zip(counts, cycle(sizes)):
        sides = random.uniform(0.03, 1, (count, 1)) * random.uniform(0.6, 1, (count, 2))
        corners = random.uniform(0, 1 - sides)
        boxes = (np.hstack([corners, corners + sides]) * [width, height, width, height]).astype(np.float32)
        y, x = np.ogrid[:height, :width]
        x1, y1, x2, y2 = boxes.T[..., None, None]
        masks = ((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1
        objects = InstanceData(
            bboxes=HorizontalBoxes(torch.from_numpy(boxes)),
            labels=torch.from_numpy(random.integers(CLASSES, size=count)),
            masks=BitmapMasks(masks.astype(np.uint8), height, width),
        )
        original = (height - 20, width + 9)
        scale = (width / original[1], height / original[0])
        meta = dict(img_shape=(height, width), ori_shape=original, scale_factor=scale)
        samples.append(DetDataSample(gt_instances=objects, metainfo=meta))
        inputs.append(torch.from_numpy(random.integers(256, size=(3, height, width), dtype=np.uint8)))
    return dict(inputs=inputs, data_samples=samples)


def losses_and_gradients(model, data):
    model.zero_grad()
    total, losses = model.parse_losses(model(**model.data_preprocessor(data, True), mode="loss"))
    total.backward()
    return dict(losses), {name: parameter.grad for name, parameter in model.named_parameters()}
