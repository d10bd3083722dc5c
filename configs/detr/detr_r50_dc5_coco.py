# A dilated last stage gives the transformer four times the tokens, so a GPU takes one image.
_base_ = "../detr_r50_coco.py"
model = dict(backbone=dict(dilated=True))
train_dataloader = dict(batch_size=1)
auto_scale_lr = dict(base_batch_size=16)  # a batch_size by itself would also set the total
