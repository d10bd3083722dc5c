# DeiT's recipe, with the normalisation of Google's weights.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/imagenet_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(type="densevit.MLPMixer", arch="base", drop_path_rate=0.1),
    zero_head=True,
    data_preprocessor=dict(mean=[127.5, 127.5, 127.5], std=[127.5, 127.5, 127.5]),
)
