# ImageNet-1k, or any folders in its layout, with DeiT's augmentation.
default_scope = "mmengine"
data_root = "data/imagenet"

train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(type="densevit.TrainView", size=224, rand_augment=dict(operations=2, magnitude=9, std=0.5)),
]
test_pipeline = [dict(type="densevit.LoadImage"), dict(type="densevit.TestView", size=224, crop=0.875)]

train_dataloader = dict(
    batch_size=64,
    num_workers=8,
    persistent_workers=True,
    sampler=dict(type="densevit.RepeatedSampler", repeats=3),
    collate_fn=dict(type="default_collate"),
    dataset=dict(type="densevit.ClassFolder", data_root=data_root, split="train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=64,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="densevit.ClassFolder", data_root=data_root, split="val", test_mode=True, pipeline=test_pipeline
    ),
)
test_dataloader = val_dataloader

val_evaluator = dict(type="densevit.Accuracy")
test_evaluator = val_evaluator
