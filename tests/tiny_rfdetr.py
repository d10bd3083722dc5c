"""A tiny RF-DETR, transformers' of the same size, and batches for both."""

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.structures import InstanceData
from tiny_detr import build

from densevit.models.detr.boxes import xyxy_to_cxcywh
from densevit.tasks.detection import TASK

SIDE, CLASSES = 48, 5
BACKBONE = dict(
    type="densevit.WindowedDINOv2", arch=dict(width=16, depth=8, heads=2), patch=8, image_size=SIDE
)
MODEL = dict(
    type="densevit.RFDETR",
    backbone=BACKBONE,
    num_classes=CLASSES,
    decoder_layers=2,
    num_queries=10,
    groups=3,
    width=16,
    hidden=24,
    heads=2,
    cross_heads=4,
)


def tiny_rfdetr(**options):
    return build(MODEL | options)


def transformers_rfdetr(masks=False, classes=CLASSES, stage_ends=(2, 4, 6, 8), **options):
    import transformers

    backbone = transformers.RfDetrDinov2Config(
        hidden_size=16,
        num_hidden_layers=8,
        num_attention_heads=2,
        patch_size=8,
        image_size=SIDE,
        num_windows=2,
        out_indices=list(stage_ends),
    )
    sizes = dict(d_model=16, decoder_ffn_dim=24, intermediate_size=64, decoder_layers=2, decoder_n_points=2)
    sizes |= dict(decoder_self_attention_heads=2, decoder_cross_attention_heads=4, num_queries=10)
    sizes |= dict(group_detr=3, num_labels=classes, dropout=0.0, layer_norm_eps=1e-6)
    kind = transformers.RfDetrForInstanceSegmentation if masks else transformers.RfDetrForObjectDetection
    return scramble(kind(transformers.RfDetrConfig(backbone_config=backbone, **sizes | options)))


@torch.no_grad()
def scramble(model):
    """No two tensors are alike, and none is zero: fresh norms, biases and box layers would hide a mix-up."""
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (
            parameter[0].numel() ** -0.5 / 4 if parameter.ndim > 1 else 0.1
        )
    return model


def batch(sizes=((SIDE, SIDE),) * 2, counts=(3, 2)):
    """Images of these (height, width) `sizes`, padded, and their data samples."""
    images, samples = torch.zeros(len(sizes), 3, *np.max(sizes, 0)), []
    random = np.random.default_rng(0)
    for image, (height, width), count in zip(images, sizes, counts, strict=True):
        image[:, :height, :width].normal_()
        drawn = TASK.random_labels(random, (height, width), CLASSES).gt_instances[:count]
        masks = BitmapMasks(drawn.masks.to_ndarray(), height, width)
        objects = InstanceData(bboxes=drawn.bboxes.tensor, labels=drawn.labels, masks=masks)
        shapes = dict(img_shape=(height, width), ori_shape=(height, width), scale_factor=(1.0, 1.0))
        samples.append(DetDataSample(gt_instances=objects, metainfo=shapes))
    return images, samples


def peer_targets(samples, key="class_labels"):
    return [
        {
            key: sample.gt_instances.labels,
            "boxes": xyxy_to_cxcywh(sample.gt_instances.bboxes / torch.tensor(sample.img_shape[::-1] * 2)),
            "masks": sample.gt_instances.masks.to_tensor(torch.bool, "cpu"),
        }
        for sample in samples
    ]
