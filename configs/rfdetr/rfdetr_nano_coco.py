_base_ = "rfdetr_small_coco.py"
crop_size = (384, 384)
model = dict(backbone=dict(image_size=384), decoder_layers=2)
