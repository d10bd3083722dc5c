# ADE20K (SceneParse150): 150 classes, stored as 1 to 150 with 0 for unlabelled pixels.
default_scope = "mmseg"
data_root = "data/ade/ADEChallengeData2016"
crop_size = (512, 512)

train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(type="densevit.LoadMask"),
    dict(type="RandomResize", scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
    dict(type="densevit.RandomCrop", crop_size=crop_size, cat_max_ratio=0.75),
    dict(type="densevit.RandomFlip", prob=0.5),
    dict(type="densevit.PhotoMetricDistortion"),
    dict(type="densevit.PackSegInputs"),
]
test_pipeline = [
    dict(
        type="LoadImageFromFile", _scope_="densevit"
    ),  # densevit.LoadImage, by the name that inferencers seek
    dict(type="Resize", scale=(2048, 512), keep_ratio=True),
    dict(type="densevit.LoadMask"),  # after Resize: scores are taken at the original size
    dict(type="PackSegInputs"),
]
tta_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(
        type="TestTimeAug",
        transforms=[
            [dict(type="Resize", scale_factor=r, keep_ratio=True) for r in (0.5, 0.75, 1.0, 1.25, 1.5, 1.75)],
            [dict(type="RandomFlip", prob=p, direction="horizontal") for p in (0.0, 1.0)],
            [dict(type="densevit.LoadMask")],
            [dict(type="PackSegInputs")],
        ],
    ),
]
tta_model = dict(type="SegTTAModel")

train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="InfiniteSampler", shuffle=True),
    dataset=dict(
        type="densevit.SegDataset",
        data_root=data_root,
        data_prefix=dict(img_path="images/training", seg_map_path="annotations/training"),
        reduce_zero_label=True,
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=1,
    num_workers=2,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="densevit.SegDataset",
        data_root=data_root,
        data_prefix=dict(img_path="images/validation", seg_map_path="annotations/validation"),
        reduce_zero_label=True,
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="densevit.IoUMetric", iou_metrics=["mIoU"])
test_evaluator = val_evaluator
visualizer = dict(type="SegLocalVisualizer", vis_backends=[dict(type="LocalVisBackend")])
