_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/imagenet.py",
    "../_base_/schedules/cifar_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(type="densevit.AlterNet", arch="resnet50", drop_path_rate=0.1),
    data_preprocessor=dict(mixup=1.0, cutmix=0.8),
)
optim_wrapper = dict(clip_grad=None)
auto_scale_lr = dict(base_batch_size=128)
train_dataloader = dict(sampler=dict(repeats=1))
