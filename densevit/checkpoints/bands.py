"""Starts a model for any number of bands from weights for red, green and blue."""

import inspect

import torch
from torch import Tensor, nn

from densevit.checkpoints.reading import State


def bands_of(model: nn.Module) -> int:
    """The `in_channels` that a backbone, or a model's, was built with. The hosts' do not keep the number."""
    backbone = next((part for name, part in model.named_modules() if name.endswith("backbone")), model)
    constructors = (vars(owner)["__init__"] for owner in type(backbone).__mro__ if "__init__" in vars(owner))
    if not any("in_channels" in inspect.signature(each).parameters for each in constructors):
        return 3  # whatever its first layer reads: YOLOX's takes four pixels at once
    inputs = [
        layer.in_features if isinstance(layer, nn.Linear) else layer.in_channels
        for layer in backbone.modules()
        if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    ]
    return 3 if 3 in inputs or not inputs else inputs[0]


def colour_shares(bands: int) -> Tensor:
    """(3, bands), with rows that sum to 1. Bands take the colours in turn; a spare colour takes all."""
    taken = (torch.arange(bands) % 3 == torch.arange(3)[:, None]).float()
    taken[bands:] = 1
    return taken / taken.sum(1, keepdim=True)


def spread_colours(model: nn.Module, state: State) -> State:
    """Weights that give the same features for bands that repeat an image's colours. Any layout will do."""
    if (bands := bands_of(model)) == 3:
        return state
    readers = {(len(p), 3, *p.shape[2:]) for p in model.parameters() if p.ndim == 4 and p.shape[1] == bands}
    return state | {
        key: torch.einsum("ocyx,cb->obyx", value.float(), colour_shares(bands))
        for key, value in state.items()
        if value.shape in readers
    }
