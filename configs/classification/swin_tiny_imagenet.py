# DeiT's recipe, with timm's test crop.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/imagenet_300e.py",
    "../_base_/runtime.py",
]
model = dict(backbone=dict(type="densevit.SwinTransformer", arch="tiny", drop_path_rate=0.2))
optim_wrapper = dict(clip_grad=dict(max_norm=5.0))
_base_.test_pipeline[1].update(crop=0.9)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
