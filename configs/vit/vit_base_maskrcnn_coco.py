# As in ViTDet, the whole pyramid comes from the last block.
_base_ = "deit_small_maskrcnn_coco.py"

model = dict(
    data_preprocessor=dict(mean=[127.5, 127.5, 127.5], std=[127.5, 127.5, 127.5]),
    backbone=dict(type="densevit.ViT", arch="base", out_indices=(3,)),
    neck=[
        dict(type="densevit.Pyramid", in_channels=[768]),
        dict(type="FPN", in_channels=[768] * 4, out_channels=256, num_outs=5),
    ],
)
