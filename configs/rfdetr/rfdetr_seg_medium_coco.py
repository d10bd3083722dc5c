_base_ = "rfdetr_seg_small_coco.py"
crop_size = (432, 432)
model = dict(backbone=dict(image_size=432), decoder_layers=5, num_queries=200)
