# ViT-Ti on an 8x8 grid with 5x5 local attention. window=None attends globally.
_base_ = "alternet_resnet50_cifar100.py"

model = dict(
    backbone=dict(
        _delete_=True,
        type="densevit.ViT",
        arch=dict(width=192, depth=12, heads=3, patch=4),
        image_size=32,
        window=5,
        pool="mean_then_norm",
        qkv_bias=False,
        drop_path_rate=0.1,
    )
)
