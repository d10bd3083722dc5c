# DINOv2-S under a light decoder. `densevit train detection --data-root DIR` fits it to the data, and keeps
# the mask head if that has masks.
_base_ = [
    "_base_/models/detector_inputs.py",
    "_base_/datasets/coco.py",
    "_base_/schedules/light.py",
    "_base_/runtime.py",
]

model = dict(
    type="densevit.LightDetector",
    data_preprocessor=dict(pad_size_divisor=16),
    backbone=dict(
        type="densevit.DINOv2",
        arch="small",
        stride=16,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    num_classes=80,
    mask_head=True,
    test_cfg=dict(nms_pre=1000, score_thr=0.01, iou_thr=0.6, max_per_img=100),
)

train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="densevit.RandomWindow", crop_size=(512, 512), scale=(864, 512), jitter=1.4, focus=0.5),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackDetInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="densevit"),
    dict(type="Resize", scale=(864, 512), keep_ratio=True),
    dict(
        type="PackDetInputs",
        meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "objects"),
    ),
]
train_dataloader = dict(
    batch_size=16,
    num_workers=8,
    sampler=dict(type="InfiniteSampler"),
    batch_sampler=None,
    dataset=dict(pipeline=train_pipeline),
)
val_dataloader = dict(dataset=dict(pipeline=test_pipeline))
test_dataloader = val_dataloader
