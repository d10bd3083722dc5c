# A small MPViT UperNet for the generated scenes of `densevit demo`, which it learns in a minute on a CPU.
_base_ = "mpvit_upernet_ade20k.py"

data_root = "work_dirs/demo/scenes"
metainfo = dict(
    classes=("sky", "field", "road", "house", "tree", "car", "balloon"),
    palette=[
        (110, 190, 250),
        (150, 215, 90),
        (120, 110, 140),
        (235, 85, 60),
        (0, 125, 85),
        (255, 205, 30),
        (205, 70, 215),
    ],
)

model = dict(
    data_preprocessor=dict(size=(96, 96)),
    backbone=dict(
        arch=dict(_delete_=True, widths=(24, 32, 48, 64), depths=(1, 1, 1, 1), mlp_ratio=2),
        drop_path_rate=0.0,
        init_cfg=None,
    ),
    decode_head=dict(in_channels=[32, 48, 64, 64], channels=32, num_classes=7),
    auxiliary_head=dict(in_channels=64, channels=32, num_classes=7),
)

train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(type="densevit.LoadMask"),
    dict(type="Resize", scale=(96, 96), keep_ratio=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="PackSegInputs"),
]
test_pipeline = [
    dict(type="LoadImageFromFile", _scope_="densevit"),
    dict(type="Resize", scale=(96, 96), keep_ratio=True),
    dict(type="densevit.LoadMask"),
    dict(type="PackSegInputs"),
]
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(data_root=data_root, metainfo=metainfo, pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=8,
    num_workers=0,
    persistent_workers=False,
    dataset=dict(data_root=data_root, metainfo=metainfo, pipeline=test_pipeline),
)
test_dataloader = val_dataloader

optim_wrapper = dict(optimizer=dict(lr=5e-3))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, by_epoch=False, begin=0, end=15),
    dict(type="PolyLR", power=1.0, eta_min=0.0, by_epoch=False, begin=15, end=240),
]
train_cfg = dict(max_iters=240, val_interval=60)
auto_scale_lr = dict(base_batch_size=8)
default_hooks = dict(logger=dict(interval=20))
randomness = dict(seed=0)
