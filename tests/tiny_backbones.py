"""A tiny model of every backbone family, for the contract suite and other quick tests."""

import inspect

from densevit.models.backbones import catalogue

_PVT = dict(depths=(1, 2, 1, 1), widths=(8, 12, 16, 20), heads=(1, 2, 2, 4), mlp_ratios=(2, 2, 2, 2))
_VIT = dict(width=16, depth=4, heads=2, patch=8)

# One entry per family: the `arch` of its tiny model.
TINY = {
    "mpvit": dict(widths=(16, 16, 24, 24), depths=(1, 1, 1, 1)),
    "swin": dict(width=8, depths=(2, 1, 2, 1), heads=(1, 2, 2, 4)),
    "pvt": _PVT,
    "pvtv2": _PVT,
    "pcpvt": _PVT,
    "vit": _VIT,
    "deit": _VIT,
    "cpvt": _VIT,
    "dinov2": _VIT,
    "mixer": dict(width=16, depth=4, patch=8),
    "resnet": dict(depths=(2, 1, 1, 1), width=4),
    "sasa": dict(depths=(1, 1, 1, 1), width=8, heads=2),
    "alternet": dict(depths=(1, 2, 1, 2), attention=(0, 1, 0, 1), width=8, heads=(1, 1, 1, 2), head_width=8),
}

FAMILIES = {family.family: family for family, _ in catalogue().values()}


def tiny(family, size=(64, 96), **options):
    """`size` matters only to a family that is built for one input size."""
    if "image_size" in inspect.signature(FAMILIES[family]).parameters:
        options["image_size"] = size
    return FAMILIES[family](arch=TINY[family], **options)
