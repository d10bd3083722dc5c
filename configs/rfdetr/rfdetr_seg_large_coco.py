_base_ = "rfdetr_seg_small_coco.py"
crop_size = (504, 504)
model = dict(backbone=dict(image_size=504), decoder_layers=5, num_queries=200)
