# CIFAR-100 with AlterNet's augmentation. CIFAR-10 needs only its folder and model.num_classes=10.
# A tenth of the training images validates, so that the test images never choose best.pth.
default_scope = "mmengine"
data_root = "data/cifar"

train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(
        type="densevit.TrainView", size=32, padding=4, rand_augment=dict(operations=2, magnitude=9, std=1.0)
    ),
]
test_pipeline = [dict(type="densevit.LoadImage"), dict(type="densevit.TestView", size=32, crop=None)]

train_dataloader = dict(
    batch_size=96,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=True),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="densevit.CIFAR",
        data_root=data_root,
        split="train",
        holdout=dict(part="train", fraction=0.1, seed=0),
        pipeline=train_pipeline,
    ),
)
val_dataloader = dict(
    batch_size=64,
    num_workers=4,
    persistent_workers=True,
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="densevit.CIFAR",
        data_root=data_root,
        split="train",
        holdout=dict(part="val", fraction=0.1, seed=0),
        test_mode=True,
        pipeline=test_pipeline,
    ),
)
test_dataloader = dict(
    val_dataloader,
    dataset=dict(
        type="densevit.CIFAR", data_root=data_root, split="test", test_mode=True, pipeline=test_pipeline
    ),
)

val_evaluator = dict(type="densevit.Accuracy")
test_evaluator = val_evaluator
