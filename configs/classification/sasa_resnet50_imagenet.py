_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/imagenet_130e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(type="densevit.SASAResNet", arch="resnet50", stem="conv"),
    label_smoothing=0.0,
    data_preprocessor=dict(erasing=0.0, mixup=0.0, cutmix=0.0),
)
_base_.train_pipeline[1].rand_augment = None
train_dataloader = dict(sampler=dict(repeats=1), dataset=dict(pipeline=_base_.train_pipeline))
