"""Finds the layer of a config's model that is given other channels than it takes."""

from functools import partial
from typing import Any

import torch
from mmengine import Config
from torch import Tensor, nn

from densevit.adapt.probing import SIDE, build_on_meta
from densevit.checkpoints.bands import bands_of
from densevit.errors import UserError
from densevit.ops import backend


def check_channels(config: Config) -> None:
    """Runs the backbone, neck and heads without weights, as far as they run so."""
    try:
        model: Any = build_on_meta(config.model, config.get("default_scope")).eval()
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d):
                layer.register_forward_pre_hook(partial(_check, name))
        with backend.using("plain"), torch.no_grad():
            maps = model.extract_feat(torch.empty(1, bands_of(model), SIDE, SIDE, device="meta"))
            for name, head in model.named_children():
                if name.endswith("_head"):
                    head(maps)
    except UserError:
        raise
    except Exception:  # some parts need real values
        return


def _check(name: str, layer: nn.Conv2d, inputs: tuple[Tensor]) -> None:
    if inputs[0].shape[1] != layer.in_channels:
        raise UserError(
            f"model.{name} takes {layer.in_channels} channels, and is given {inputs[0].shape[1]}. "
            "After a change of backbone, in_channels must follow: "
            "`densevit init CONFIG --backbone NAME --out FILE` sets them."
        )
