# RetinaNet on MPViT-S with detectron2's settings, for 80 classes.
_base_ = "detector_inputs.py"

model = dict(
    type="densevit.RetinaNet",
    backbone=dict(
        type="densevit.MPViT",
        arch="small",
        out_indices=(1, 2, 3),
        drop_path_rate=0.2,
        norm_cfg=dict(type="SyncBN"),
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(
        type="FPN",
        in_channels=[216, 288, 288],
        out_channels=256,
        num_outs=5,
        add_extra_convs="on_input",
        relu_before_extra_convs=True,
    ),
    bbox_head=dict(
        type="densevit.RetinaHead",
        num_classes=80,
        in_channels=256,
        feat_channels=256,
        stacked_convs=4,
        anchor_generator=dict(
            type="AnchorGenerator",
            octave_base_scale=4,
            scales_per_octave=3,
            ratios=[0.5, 1.0, 2.0],
            strides=[8, 16, 32, 64, 128],
        ),
        loss_cls=dict(type="FocalLoss", use_sigmoid=True, gamma=2.0, alpha=0.25),
        loss_bbox=dict(type="L1Loss"),
        divisor_momentum=0.9,
    ),
    train_cfg=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.4, min_pos_iou=0.0),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=dict(
        nms_pre=1000,
        min_bbox_size=0,
        score_thr=0.05,
        nms=dict(type="nms", iou_threshold=0.5),
        max_per_img=100,
    ),
)
