"""A tiny DETR, mmdet's of the same size, and batches for both."""

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData

from densevit.configure.loading import load_config

BACKBONE = dict(type="densevit.FrozenResNet", arch=dict(depths=(3, 4, 6, 3), width=2))
TRANSFORMER = dict(
    type="densevit.DETRTransformer",
    width=16,
    heads=2,
    hidden=24,
    encoder_layers=2,
    decoder_layers=3,
    num_queries=30,
    dropout=0.0,
)


def build(config):
    with DefaultScope.overwrite_default_scope("mmdet"):
        return MODELS.build(config)


def tiny_detr(num_classes=80, backbone=BACKBONE, **transformer):
    transformer = TRANSFORMER | transformer
    return build(
        dict(type="densevit.DETR", num_classes=num_classes, backbone=backbone, transformer=transformer)
    )


def mmdet_detr(**options):
    """`options` are merged into the config's model."""
    attention, ffn = (
        dict(embed_dims=16, num_heads=2, dropout=0.0),
        dict(embed_dims=16, feedforward_channels=24, ffn_drop=0.0),
    )
    layer = dict(self_attn_cfg=attention, ffn_cfg=ffn)
    model = dict(
        num_queries=30,
        backbone=dict(base_channels=2, init_cfg=None),
        neck=dict(in_channels=[64], out_channels=16),
        encoder=dict(num_layers=2, layer_cfg=layer),
        decoder=dict(num_layers=3, layer_cfg=layer | dict(cross_attn_cfg=attention)),
        positional_encoding=dict(num_feats=8),
        bbox_head=dict(embed_dims=16),
        test_cfg=dict(max_per_img=30),
    )
    config = load_config("mmdet::detr/detr_r50_8xb2-150e_coco.py", dict(model=model))
    config.merge_from_dict({f"model.{key}": value for key, value in options.items()})
    return build(config.model)


def randomise(model):
    """Moves biases, norms and statistics off their constant starting values, which hide mix-ups."""
    for key, value in model.state_dict().items():
        if value.is_floating_point() and value.ndim == 1:
            if key.endswith(("weight", "running_var")):
                value.uniform_(0.6, 1.2)
            else:
                value.normal_(0, 0.1)
        elif key.endswith("weight") and "quer" not in key:
            torch.nn.init.kaiming_normal_(value, nonlinearity="linear" if value.ndim == 4 else "relu")
    return model


def random_boxes(count):
    """(cx, cy, w, h) inside the unit square."""
    size = torch.rand(count, 2) * 0.5 + 0.02
    return torch.cat([size / 2 + torch.rand(count, 2) * (1 - size), size], dim=1)


def batch(sizes=((97, 130), (120, 75)), objects=(3, 5)):
    """Zero-padded images of these sizes, and their samples."""
    padded = tuple(max(side) for side in zip(*sizes, strict=True))
    images, samples = torch.zeros(len(sizes), 3, *padded), []
    for image, (height, width), count in zip(images, sizes, objects, strict=True):
        image[:, :height, :width].normal_()
        centre, size = (random_boxes(count) * torch.tensor([width, height] * 2)).chunk(2, dim=1)
        meta = dict(img_shape=(height, width), batch_input_shape=padded, scale_factor=(0.5, 0.25))
        truth = InstanceData(
            bboxes=torch.cat([centre - size / 2, centre + size / 2], 1), labels=torch.randint(80, (count,))
        )
        samples.append(DetDataSample(metainfo=meta, gt_instances=truth))
    return images, samples


def total(losses):
    return sum(value for key, value in losses.items() if "loss" in key)


def same_points(*size, device=None):
    """Stands in for torch.rand, and gives every mask the same points, whatever the order of the draws."""
    size = size[0] if len(size) == 1 else size
    return torch.empty(size[-2:]).uniform_(generator=torch.Generator().manual_seed(0)).expand(size).clone()
