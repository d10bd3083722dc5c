# DINO (Zhang et al., 2022) with four scales, on the 12-epoch schedule. It takes mmdet's checkpoints.
_base_ = [
    "../_base_/models/detector_inputs.py",
    "../_base_/datasets/coco_boxes_multiscale.py",
    "../_base_/schedules/detr_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    type="densevit.DINO",
    num_queries=900,
    with_box_refine=True,
    as_two_stage=True,
    data_preprocessor=dict(pad_size_divisor=1),
    backbone=dict(
        type="densevit.FrozenResNet",
        arch="r50",
        out_indices=(1, 2, 3),
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(
        type="ChannelMapper",
        in_channels=[512, 1024, 2048],
        out_channels=256,
        kernel_size=1,
        num_outs=4,
        norm_cfg=dict(type="GN", num_groups=32),
        act_cfg=None,
    ),
    positional_encoding=dict(num_feats=128, normalize=True, temperature=20),
    encoder=dict(
        num_layers=6,
        layer_cfg=dict(
            self_attn_cfg=dict(embed_dims=256, dropout=0.0),
            ffn_cfg=dict(embed_dims=256, feedforward_channels=2048),
        ),
    ),
    decoder=dict(
        num_layers=6,
        return_intermediate=True,
        post_norm_cfg=None,
        layer_cfg=dict(
            self_attn_cfg=dict(embed_dims=256, num_heads=8),
            cross_attn_cfg=dict(embed_dims=256, dropout=0.0),
            ffn_cfg=dict(embed_dims=256, feedforward_channels=2048),
        ),
    ),
    dn_cfg=dict(label_noise_scale=0.5, box_noise_scale=1.0, group_cfg=dict(num_dn_queries=100)),
    bbox_head=dict(
        type="densevit.DINOHead",
        num_classes=80,
        sync_cls_avg_factor=True,
        loss_cls=dict(type="FocalLoss"),
        loss_bbox=dict(type="L1Loss", loss_weight=5.0),
        loss_iou=dict(type="GIoULoss", loss_weight=2.0),
    ),
    train_cfg=dict(
        assigner=dict(
            type="HungarianAssigner",
            match_costs=[
                dict(type="FocalLossCost", weight=2.0),
                dict(type="BBoxL1Cost", weight=5.0, box_format="xywh"),
                dict(type="IoUCost", weight=2.0),
            ],
        )
    ),
    test_cfg=dict(max_per_img=300),
)
param_scheduler = [dict(type="MultiStepLR", milestones=[11], gamma=0.1, by_epoch=True)]
train_cfg = dict(max_epochs=12)
auto_scale_lr = dict(base_batch_size=16)
