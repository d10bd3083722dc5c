"""Gives a config our drop-in parts for mmdet's DETR family and DMNet, where they compute the same loss."""

from typing import Any

from densevit.adapt.probing import build_on_meta
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import type_name
from densevit.errors import UserError
from densevit.models.build import building

# Our classes have mmdet's names. Other detectors use these heads in ways of their own.
DROP_INS = {
    "DETR": ("bbox_head", "DETRHead", False),
    "DeformableDETR": ("bbox_head", "DeformableDETRHead", True),
    "DINO": ("bbox_head", "DINOHead", True),
    "Mask2Former": ("panoptic_head", "Mask2FormerHead", False),
}


def swap_head(model: dict[str, Any], scope: str) -> list[str]:
    """Edits the model's config, and returns the changes."""
    if filtering := [part for part in dicts_in(model) if part.get("type") in ("DMHead", "mmseg.DMHead")]:
        for part in filtering:
            part["type"] = "densevit.DMHead"
        return ["It uses densevit.DMHead: the same weights and loss, and it takes channels-last maps."]
    key, name, with_detector = DROP_INS.get(type_name(model), ("", "", False))
    head = model.get(key)
    if not head or head["type"] not in (name, f"mmdet.{name}"):
        return []
    try:
        with building("head"):
            build_on_meta(type(head)(head, type=f"densevit.{name}", train_cfg=model.get("train_cfg")), scope)
    except UserError as reason:
        return [f"The head stays as it is. {reason}"]
    swapped = [model, head] if with_detector else [head]
    for part in swapped:
        part["type"] = f"densevit.{type_name(part)}"
    return [f"It uses {' and '.join(part['type'] for part in swapped)}: the same weights and loss, faster."]
