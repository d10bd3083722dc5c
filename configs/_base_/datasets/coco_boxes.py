# coco.py without masks.
_base_ = "coco.py"

_base_.train_pipeline[1].with_mask = False
train_dataloader = dict(dataset=dict(pipeline=_base_.train_pipeline))
val_evaluator = dict(metric="bbox")
test_evaluator = val_evaluator
