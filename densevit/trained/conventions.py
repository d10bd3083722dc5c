"""Settings of the library that trained a file, where only the file's layout tells which one that was."""

from typing import Any

from mmengine import Config

from densevit.checkpoints.detectron2 import is_detectron2
from densevit.checkpoints.reading import State
from densevit.configure.parts import steps_for_testing, type_name


def follow_conventions(config: Config, model: dict[str, Any], state: State) -> None:
    """Edits the config and its `model`, where they leave the setting at its default."""
    if is_detectron2(state):
        for step in steps_for_testing(config):
            if type_name(step) == "Resize":
                step.setdefault("backend", "pillow")
        if (head := model.get("bbox_head") or {}).get("type") == "densevit.RetinaHead":
            head["bbox_coder"] = {
                "type": "DeltaXYWHBBoxCoder",
                "clip_border": False,
                **head.get("bbox_coder", {}),
            }
            model["test_cfg"].setdefault("clip_after_nms", True)
    is_mmsegs_pcpvt = any(key.startswith("backbone.position_encodings.") for key in state)
    if is_mmsegs_pcpvt and (backbone := model.get("backbone") or {}).get("type") == "densevit.PCPVT":
        backbone.setdefault("norm_cfg", dict(type="LN", eps=1e-5))
