_base_ = "deit_small_imagenet.py"

model = dict(
    backbone=dict(arch="small_distilled"),
    distillation=dict(
        teacher=dict(type="densevit.TimmClassifier", name="regnety_160"),
        weights="hf:timm/regnety_160.deit_in1k",
        kind="hard",
        alpha=0.5,
    ),
)
