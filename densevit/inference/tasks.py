"""Runs a model of each task on one preprocessed image, in memory that a large photo can afford."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from densevit.errors import UserError
from densevit.inference.naming import Naming
from densevit.inference.results import Detections, Mask, Segmentation, TopClasses

TOP_CLASSES = 5
# Detectors give every mask at the image's size. Above this many pixels they are asked for smaller ones,
# which still have more detail than the model's input.
MASK_PIXELS = 1920 * 1200


def segment(model: Any, inputs: Tensor, sample: Any, naming: Naming) -> Segmentation:
    from densevit.models.segmentation.segmentor import EncoderDecoder
    from densevit.models.segmentation.sliding_windows import Windows, label_maps

    if isinstance(model, EncoderDecoder) and model.out_channels > 1:
        labels = model.predict(inputs, [sample])[0].pred_sem_seg.data[0]
    else:  # mmseg's own `predict` would enlarge every class's logits to the image's size
        logits = model.inference(inputs, [sample.metainfo]).float()
        if logits.shape[1] == 1:
            threshold = torch.full_like(logits, model.decode_head.threshold).logit()
            logits = torch.cat([threshold, logits], dim=1)
        size = logits.shape[2:]
        (labels,) = label_maps([logits], Windows(size, size, size, model.align_corners), [sample.metainfo])
    dtype = torch.uint8 if len(naming.classes) <= 256 else torch.uint16
    return Segmentation(naming.classes, naming.palette, labels.to(dtype).cpu().numpy())


def classify(model: Any, inputs: Tensor, sample: Any, naming: Naming) -> TopClasses:
    scores = model(inputs, [sample], mode="predict")[0].pred_score.float().cpu()
    best = scores.topk(min(TOP_CLASSES, len(scores)))
    return TopClasses(naming.classes, naming.palette, best.indices.numpy(), best.values.numpy())


def detect(model: Any, inputs: Tensor, sample: Any, naming: Naming) -> Detections:
    size = np.array(sample.ori_shape[::-1])
    canvas = np.ceil(size * min(1, (MASK_PIXELS / size.prod()) ** 0.5)).astype(int)
    growth = size / canvas
    scale = np.multiply(sample.get("scale_factor", (1, 1)), growth)
    sample.set_metainfo(dict(ori_shape=tuple(canvas[::-1].tolist()), scale_factor=tuple(scale.tolist())))
    found = model(inputs, [sample], mode="predict")[0].get("pred_instances")
    if found is None:
        raise UserError(
            f"This {type(model).__name__} gives no boxes or instance masks, so it cannot be used."
        )
    boxes = getattr(found.bboxes, "tensor", found.bboxes).float().cpu().numpy()
    boxes = (boxes * np.tile(growth, 2)).clip(0, np.tile(size, 2)).astype(np.float32)
    result = Detections(
        naming.classes,
        naming.palette,
        found.labels.cpu().numpy(),
        found.scores.float().cpu().numpy(),
        boxes,
        None,
    )
    if "masks" in found:
        masks = [_cut_out(whole, size, growth) for whole in torch.as_tensor(found.masks).bool().cpu().numpy()]
        if not boxes.any():  # SOLO and its kin find masks alone
            boxes[:] = np.reshape(
                [(m.left, m.top, m.left + m.width, m.top + m.height) for m in masks], (-1, 4)
            )
        result = replace(result, masks=masks)
    return result.select(np.argsort(-result.scores, kind="stable"))


def _cut_out(whole: np.ndarray, size: np.ndarray, growth: np.ndarray) -> Mask:
    x, y, across, down = cv2.boundingRect(whole.view(np.uint8))
    left, top, right, bottom = np.rint(np.tile(growth, 2) * (x, y, x + across, y + down)).astype(int).tolist()
    stored = whole[y : y + down, x : x + across].copy()
    return Mask((int(size[1]), int(size[0])), left, top, right - left, bottom - top, stored)
