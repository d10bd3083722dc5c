# COCO with DETR's augmentation: a random scale, after a random crop for half of the images.
_base_ = "coco.py"

rescale = dict(
    type="RandomChoiceResize", scales=[(1333, short) for short in range(480, 801, 32)], keep_ratio=True
)
crop = [
    # The long side has no limit here.
    dict(type="RandomChoiceResize", scales=[(10**6, short) for short in (400, 500, 600)], keep_ratio=True),
    dict(type="RandomCrop", crop_type="absolute_range", crop_size=(384, 600), allow_negative_crop=True),
]
train_pipeline = [
    dict(type="densevit.LoadImage"),
    dict(type="LoadAnnotations", with_bbox=True, with_mask=True),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomChoice", transforms=[[rescale], [*crop, rescale]]),
    dict(type="PackDetInputs"),
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
del rescale, crop
