# The convolutional baseline, with the test crop of hf:timm/resnet50.a1_in1k.
_base_ = "sasa_resnet50_imagenet.py"

model = dict(backbone=dict(attention_stages=()))
_base_.test_pipeline[1].update(crop=0.95)
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
