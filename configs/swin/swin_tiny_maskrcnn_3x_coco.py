_base_ = "../swin_maskrcnn_coco.py"
_base_.param_scheduler[1].milestones = [27, 33]
model = dict(backbone=dict(drop_path_rate=0.2))
train_cfg = dict(max_epochs=36)
