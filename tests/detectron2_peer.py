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
found = {}
for path in (folder / "images").iterdir():
    fields = predictor(read_image(str(path), "BGR"))["instances"].get_fields()
    found[path.name] = fields | dict(pred_boxes=fields["pred_boxes"].tensor)
torch.save(found, folder / "found.pth")
