"""Runs one of the MPViT authors' detectors in detectron2, in a Python that has it.

Arguments: their `detectron2` folder, a config in it, a folder with state.pth and images/, and config options.
It writes model.pth there as their training would, and found.pth with each image's detections.
"""

import sys
from pathlib import Path

import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.layers import paste_masks_in_image
from detectron2.solver import build_lr_scheduler

authors, name, folder, *options = sys.argv[1:]
sys.path.insert(0, authors)
config, folder = get_cfg(), Path(folder)
__import__("mpvit").add_mpvit_config(config)
config.merge_from_file(f"{authors}/configs/{name}")
config.merge_from_list(["MODEL.WEIGHTS", "", "MODEL.DEVICE", "cpu", *options])
predictor = DefaultPredictor(config)
predictor.model.load_state_dict(torch.load(folder / "state.pth"))

optimizer = torch.optim.AdamW(predictor.model.parameters())
parts = dict(optimizer=optimizer, scheduler=build_lr_scheduler(config, optimizer))
DetectionCheckpointer(predictor.model, str(folder), **parts).save("model", iteration=89999)
found, unpasted = {}, []
if config.MODEL.MASK_ON:
    predictor.model.roi_heads.mask_head.register_forward_hook(lambda *call: unpasted.extend(call[2]))
for path in (folder / "images").iterdir():
    objects = predictor(read_image(str(path), "BGR"))["instances"]
    found[path.name] = objects.get_fields() | dict(pred_boxes=objects.pred_boxes.tensor)
    if unpasted:  # the pixels that are surely inside a mask, and those that rounding may put there
        pasting = unpasted.pop().pred_masks[:, 0], objects.pred_boxes, objects.image_size
        found[path.name]["bounds"] = [paste_masks_in_image(*pasting, 0.5 + gap) for gap in (1e-3, -1e-3)]
torch.save(found, folder / "found.pth")
