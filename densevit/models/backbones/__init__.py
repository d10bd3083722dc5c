"""Backbones, one family per file. `base.py` is their contract."""

from typing import Any

from densevit.checkpoints.reading import Source
from densevit.errors import unknown_name
from densevit.models.backbones.base import Backbone
from densevit.registry import MODELS, import_package


def catalogue() -> dict[str, tuple[type[Backbone], str]]:
    """The class and `arch` of every backbone name, such as mpvit_small."""
    import_package(__name__)
    # A subclass that names no family of its own is only a preset of its parent.
    parts = MODELS.module_dict.values()
    families = [part for part in parts if "family" in vars(part) and issubclass(part, Backbone)]
    return {f"{family.family}_{arch}": (family, arch) for family in families for arch in family.archs}


def create_backbone(name: str, pretrained: Source | bool | None = None, **options: Any) -> Backbone:
    """A backbone as a plain torch module.

    `pretrained` is a path, a URL, `hf:OWNER/NAME`, or True for the published ImageNet weights.
    `options` go to the backbone's constructor.
    """
    names = catalogue()
    if name not in names:
        raise unknown_name("backbone", name, names)
    family, arch = names[name]
    if pretrained:
        source = "imagenet" if pretrained is True else pretrained
        options["init_cfg"] = dict(type="Pretrained", checkpoint=source)
    backbone = family(arch=arch, **options)
    backbone.init_weights()
    return backbone
