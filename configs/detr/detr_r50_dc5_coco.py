# A dilated last stage gives the transformer four times the tokens, so a GPU takes one image.
_base_ = "../detr_r50_coco.py"
model = dict(backbone=dict(dilated=True))
train_dataloader = dict(batch_size=1)
