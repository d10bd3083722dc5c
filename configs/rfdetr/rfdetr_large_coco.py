_base_ = "rfdetr_small_coco.py"
crop_size = (704, 704)
model = dict(backbone=dict(image_size=704), decoder_layers=4)
