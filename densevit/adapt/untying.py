"""Frees a detector's neck and heads from the backbone that they were made for."""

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
        return _project(model, width, "the RoI head, a ResNet's last stage,")
    if old["type"] == "HourglassNet" and not neck:  # each stack is supervised, and only the last predicts
        old["num_stacks"] = model["bbox_head"]["num_feat_levels"] = 1
        change = "bbox_head.num_feat_levels is 1: the others read the hourglass's earlier stacks."
        return [change, *_project(model, model["bbox_head"]["in_channels"], "the corner head")]
    if isinstance(neck, dict) and neck["type"] == "CSPNeXtPAFPN":
        return _map_channels(model, old, neck)
    return []


def _project(model: dict[str, Any], width: int, reader: str) -> list[str]:
    mapper = dict(type="ChannelMapper", in_channels=[width], out_channels=width, kernel_size=1)
    model["neck"] = type(model["backbone"])(mapper)
    return [f"Added the neck ChannelMapper, as {reader} reads {width} channels."]


def _map_channels(model: dict[str, Any], old: dict[str, Any], neck: dict[str, Any]) -> list[str]:
    """RTMDet's neck keeps its inputs' widths, which GroupNorm must divide. A P6 model reads stride 64."""
    given, width = list(neck["in_channels"]), neck["out_channels"]
    has_fourth = len(given) == 4 and len(old.get("out_indices", ())) == 4
    if not has_fourth and (neck.get("norm_cfg") or {}).get("type") != "GN":
        return []
    if has_fourth:
        old["out_indices"] = old["out_indices"][:3]
    mapper = dict(type="ChannelMapper", in_channels=given[:3], out_channels=width, kernel_size=1)
    mapper |= dict(num_outs=len(given), norm_cfg=neck.get("norm_cfg"), act_cfg=None)
    neck["in_channels"] = [width] * len(given)
    model["neck"] = [type(neck)(mapper), neck]
    return [f"Added the neck ChannelMapper, which gives CSPNeXtPAFPN {len(given)} maps of {width} channels."]
