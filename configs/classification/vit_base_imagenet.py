# DeiT's recipe, with the preprocessing of google/vit-base-patch16-224.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/imagenet_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(type="densevit.ViT", arch="base", drop_path_rate=0.1),
    data_preprocessor=dict(mean=[127.5, 127.5, 127.5], std=[127.5, 127.5, 127.5]),
)
_base_.test_pipeline[1].update(crop=None, interpolation="bilinear")
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
