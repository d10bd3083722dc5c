_base_ = "rfdetr_small_coco.py"
crop_size = (704, 704)
model = dict(backbone=dict(image_size=704), decoder_layers=4)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[3]["scale"] = test_pipeline[1]["scale"] = crop_size
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
