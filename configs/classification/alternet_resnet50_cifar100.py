_base_ = [
    "../_base_/models/classifier.py",
    "../_base_/datasets/cifar100.py",
    "../_base_/schedules/cifar_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.AlterNet",
        arch="resnet50",
        layout=("ccc", "cccA", "cccccA", "cAcA"),
        stem="cifar",
        window=4,
        drop_path_rate=0.1,
    ),
    num_classes=100,
    data_preprocessor=dict(
        mean=[129.31, 124.11, 112.40], std=[68.21, 65.41, 70.41], erasing=0.0, mixup=1.0, cutmix=0.8
    ),
)
