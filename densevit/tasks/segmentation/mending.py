"""Puts our subclasses in place of the parts of mmseg that give wrong results without a word."""

import re
from typing import Any

from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.configure.parts import steps_for_testing, type_name
from densevit.errors import UserError


def mend_segmentor(config: Config) -> None:
    from densevit.models.segmentation.region_losses import mended_losses

    for part in dicts_in(config.get("model")):
        if "loss_decode" in part:
            part["loss_decode"] = mended_losses(part["loss_decode"])
        if type_name(part) == "SegDataPreProcessor" and not (part.get("size") or part.get("size_divisor")):
            part["size_divisor"] = 1  # training needs one of the two, and some stock configs have neither
    _use_ours(config.get("model"), "DMHead")
    _use_ours(config.get("tta_model"), "SegTTAModel")
    steps = steps_for_testing(config)
    for name in map(type_name, steps):
        if re.fullmatch(r"(Center|Random)Crop|RandomRot(ate|Flip)", name):
            raise UserError(
                f"The test pipeline has {name}, after which predictions would not line up with the image. "
                "Remove it. For large images, set model.test_cfg.mode='slide'."
            )
    if "Pad" in map(type_name, steps):
        _use_ours(steps, "Pad", "PackSegInputs")
        _use_ours([config.get("model"), config.get("data_preprocessor")], "SegDataPreProcessor")


def _use_ours(parts: Any, *names: str) -> None:
    for part in dicts_in(parts):
        if type_name(part) in names:
            part["type"] = f"densevit.{type_name(part)}"
