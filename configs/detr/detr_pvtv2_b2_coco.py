_base_ = [
    "../_base_/models/detr.py",
    "../_base_/datasets/coco_boxes_multiscale.py",
    "../_base_/schedules/detr_300e.py",
    "../_base_/runtime.py",
]
model = dict(
    backbone=dict(
        type="densevit.PVTv2",
        arch="b2",
        out_indices=(3,),
        drop_path_rate=0.1,
        init_cfg=dict(type="Pretrained", checkpoint="imagenet"),
    )
)
