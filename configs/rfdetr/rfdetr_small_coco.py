_base_ = [
    "../_base_/models/detector_inputs.py",
    "../_base_/datasets/coco_square.py",
    "../_base_/schedules/rfdetr_100e.py",
    "../_base_/runtime.py",
]
model = dict(
    type="densevit.RFDETR",
    num_classes=80,
    data_preprocessor=dict(pad_size_divisor=1),  # the backbone completes its own patches
    backbone=dict(
        type="densevit.WindowedDINOv2",
        arch="small",
        patch=16,
        windows=2,
        stage_ends=[3, 6, 9, 12],
        image_size=512,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    decoder_layers=3,
    num_queries=300,
    groups=13,
)
