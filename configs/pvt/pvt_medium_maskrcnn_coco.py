_base_ = "../pvt_maskrcnn_coco.py"
model = dict(backbone=dict(type="densevit.PVT", arch="medium", drop_path_rate=0.0))
