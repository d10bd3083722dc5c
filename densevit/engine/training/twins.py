"""Learns what a setting does to a model, of ours or of a host, by building it again with another value."""

from copy import deepcopy
from typing import Any

from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.configure.parts import arguments_of, class_counts
from densevit.console import say
from densevit.layers.convolutions import FoldedConv
from densevit.models.build import build_model

_THAWED = dict(frozen_stages=-1, norm_eval=False)


def class_tensors(model: Any, config: Config) -> set[str]:
    """The keys whose shape depends on the number of classes."""
    config = deepcopy(config)
    for part, key, count in class_counts(config):
        part[key] = count + 1
        if part.get("out_channels") in (1, count):  # mmseg's heads
            part["out_channels"] = count + 1
    other = build_model(config).state_dict()
    return {key for key, value in model.state_dict().items() if value.shape != other.get(key, value).shape}


def thaw(model: Any, config: Config) -> bool:
    """Undoes the settings that preserve a backbone's pretrained weights. Returns whether there were any."""
    config = deepcopy(config)
    backbone: Any = getattr(model, "backbone", None)
    options = config.model.get("backbone") or {}
    taken = arguments_of(backbone.__class__).keys() & _THAWED.keys()
    changes = {key: _THAWED[key] for key in taken if getattr(backbone, key, _THAWED[key]) != _THAWED[key]}
    norms = [part for part in dicts_in(options) if part.get("requires_grad") is False]
    folded = [each for each in backbone.modules() if isinstance(each, FoldedConv)] if backbone else []
    if not (changes or norms or folded) or options.get("pretrained"):
        return False
    options.update(changes)
    for part in norms:
        part["requires_grad"] = True
    vars(backbone).update(changes)
    for name, parameter in build_model(config).backbone.named_parameters():
        backbone.get_parameter(name).requires_grad_(parameter.requires_grad)
    for layer in folded:
        layer.thaw()
    model.train()
    say("The backbone did not start from trained weights, so none of its stages or norms is frozen.")
    return True
