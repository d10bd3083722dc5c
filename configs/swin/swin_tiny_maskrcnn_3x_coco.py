_base_ = "../swin_maskrcnn_coco.py"
_base_.param_scheduler[1].milestones = [27, 33]
train_cfg = dict(max_epochs=36)
