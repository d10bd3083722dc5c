# DINOv2-S under a light decoder. `densevit train segmentation --data-root DIR` fits it to the data.
_base_ = ["_base_/datasets/ade20k.py", "_base_/schedules/light.py", "_base_/runtime.py"]

model = dict(
    type="densevit.LightSegmentor",
    data_preprocessor=dict(
        type="densevit.SegDataPreProcessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        size=(512, 512),
        pad_val=0,
        seg_pad_val=255,
        test_cfg=dict(size_divisor=16),
    ),
    backbone=dict(
        type="densevit.DINOv2",
        arch="small",
        stride=16,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    decode_head=dict(
        type="densevit.LightHead",
        num_classes=150,
        loss_decode=dict(type="CrossEntropyLoss", avg_non_ignore=True),
    ),
    test_cfg=dict(mode="whole"),
)
train_dataloader = dict(batch_size=16, num_workers=8)
