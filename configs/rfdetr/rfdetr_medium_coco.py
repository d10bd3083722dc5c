_base_ = "rfdetr_small_coco.py"
crop_size = (576, 576)
model = dict(backbone=dict(image_size=576), decoder_layers=4)
