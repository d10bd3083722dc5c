# The weights fix the input at 224x224, so training crops to that, and testing slides.
_base_ = [
    "../_base_/models/upernet.py",
    "../_base_/datasets/ade20k.py",
    "../_base_/schedules/ade20k_160k.py",
    "../_base_/runtime.py",
]
crop_size = (224, 224)
model = dict(
    data_preprocessor=dict(
        mean=[127.5, 127.5, 127.5], std=[127.5, 127.5, 127.5], size=crop_size, test_cfg=dict(size=crop_size)
    ),
    backbone=dict(
        type="densevit.MLPMixer",
        arch="base",
        image_size=crop_size,
        output_norm=True,
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    ),
    neck=dict(type="densevit.Pyramid", in_channels=[768] * 4),
    decode_head=dict(in_channels=[768] * 4),
    auxiliary_head=dict(in_channels=768),
    test_cfg=dict(mode="slide", crop_size=crop_size, stride=(150, 150)),
)
optim_wrapper = dict(paramwise_cfg=dict(flat_decay_mult=0.0))
_base_.train_pipeline[3].crop_size = crop_size
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
