# DeiT's recipe.
_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/imagenet_300e.py",
    "../_base_/runtime.py",
]
model = dict(backbone=dict(type="densevit.MPViT", arch="small", drop_path_rate=0.05))
