# As published: ImageNet-22K weights and 640 x 640 crops.
_base_ = "../swin_upernet_ade20k.py"
model = dict(
    data_preprocessor=dict(size=(640, 640)),
    backbone=dict(arch="large", init_cfg=dict(checkpoint="hf:timm/swin_large_patch4_window7_224.ms_in22k")),
    decode_head=dict(in_channels=[192, 384, 768, 1536]),
    auxiliary_head=dict(in_channels=768),
)
crop_size = (640, 640)
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2]["scale"] = test_pipeline[1]["scale"] = (2560, 640)
train_pipeline[3]["crop_size"] = crop_size
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
