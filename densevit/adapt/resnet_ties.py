"""Frees a detector's neck and heads from the ResNet that they were made for."""

from typing import Any

from densevit.adapt.rewiring import Incompatible

RECURSION = ("rfp_steps", "rfp_backbone", "aspp_out_channels", "aspp_dilations")


def untie(model: dict[str, Any]) -> list[str]:
    """Edits the model's config, and returns the changes."""
    old, neck = model["backbone"], model.get("neck")
    if old["type"] == "TridentResNet":
        raise Incompatible("its heads read the three branches of a TridentResNet")
    if isinstance(neck, dict) and neck["type"] == "RFP":
        options = {key: value for key, value in neck.items() if key not in RECURSION}
        model["neck"], old["output_img"] = type(neck)(options, type="FPN"), False
        return ["Neck: RFP -> FPN. Its recursion ran a second copy of the old backbone."]
    if (model.get("roi_head") or {}).get("shared_head") and not neck:
        width = model["roi_head"]["bbox_roi_extractor"]["out_channels"]
        model["neck"] = type(old)(
            type="ChannelMapper", in_channels=[width], out_channels=width, kernel_size=1
        )
        return [f"Added the neck ChannelMapper: the RoI head, a ResNet's last stage, reads {width} channels."]
    return []
