_base_ = "../pvt_maskrcnn_coco.py"
model = dict(backbone=dict(type="densevit.PVT", arch="small"))
