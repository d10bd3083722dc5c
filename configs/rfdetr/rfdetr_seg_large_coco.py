_base_ = "rfdetr_seg_small_coco.py"
crop_size = (504, 504)
model = dict(backbone=dict(image_size=504), decoder_layers=5, num_queries=200)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[3]["scale"] = test_pipeline[1]["scale"] = crop_size
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
