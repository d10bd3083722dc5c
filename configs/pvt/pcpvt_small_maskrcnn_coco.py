_base_ = "../pvt_maskrcnn_coco.py"
model = dict(backbone=dict(type="densevit.PCPVT", arch="small", drop_path_rate=0.2))
