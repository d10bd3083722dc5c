# MPViT's 3x schedule.
_base_ = "coco_90k.py"

_base_.param_scheduler[1].milestones = [210000, 250000]
train_cfg = dict(max_iters=270000)
