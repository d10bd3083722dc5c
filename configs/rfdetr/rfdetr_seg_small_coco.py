_base_ = "rfdetr_small_coco.py"
crop_size = (384, 384)
model = dict(backbone=dict(patch=12, image_size=384), mask_head=True, decoder_layers=4, num_queries=100)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1]["with_mask"] = True
train_pipeline[3]["scale"] = test_pipeline[1]["scale"] = crop_size
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
val_evaluator = test_evaluator = dict(metric=["bbox", "segm"])
