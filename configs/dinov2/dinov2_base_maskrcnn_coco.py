_base_ = "dinov2_small_maskrcnn_coco.py"

model = dict(
    backbone=dict(arch="base"),
    neck=[
        dict(type="densevit.Pyramid", in_channels=[768] * 4),
        dict(type="FPN", in_channels=[768] * 4, out_channels=256, num_outs=5),
    ],
)
