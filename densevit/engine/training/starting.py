"""A new run's first weights. Every file is read without running its code, and must fill what it is for."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from mmengine import ConfigDict
from torch import nn

from densevit.checkpoints.filling import load_start, under, without_indices
from densevit.checkpoints.normalisation import adopt_normalisation, set_normalisation
from densevit.checkpoints.reading import State, read_checkpoint, weights_in
from densevit.configure.overrides import is_pretrained
from densevit.console import say, warn
from densevit.errors import UserError
from densevit.models.backbones.base import Backbone


def initialise(model: Any, source: str | None) -> None:
    """Random values, and then `source`; without it, the files that the parts' `init_cfg` name."""
    parts = [module for module in model.modules() if is_pretrained(getattr(module, "init_cfg", None))]
    if source:
        for part in parts:
            part.init_cfg = None  # `source` overwrites them, so they are not downloaded
        model.init_weights()
        load_start(model, source)
        return
    for part in parts:
        if (start := part.init_cfg["checkpoint"]) == "imagenet" and isinstance(part, Backbone):
            set_normalisation(model, part.published().source, vars(part.published()))
        else:
            adopt_normalisation(model, start, read_checkpoint(start))
    with tempfile.TemporaryDirectory() as folder:
        checks = [
            _HostLoad(part, Path(folder, f"{id(part)}.pth"))
            for part in parts
            if not isinstance(part, Backbone)
        ]
        model.init_weights()
    for check in checks:
        check.verify()
    if not parts:
        say("Training from scratch.")
        if getattr(getattr(model, "backbone", None), "frozen_stages", -1) >= 0:
            warn(
                "The backbone's frozen stages keep their random weights. Set model.backbone.frozen_stages=-1."
            )


class _HostLoad:
    """Lets a host's module convert and load its own weights, from a copy that holds only tensors."""

    def __init__(self, module: Any, copy: Path) -> None:
        self.module = module
        self.source = module.init_cfg["checkpoint"]
        self.unfilled = {name: p.shape for name, p in module.named_parameters() if p.ndim > 1}
        self.layers = set(self.unfilled)
        torch.save({"state_dict": weights_in(read_checkpoint(self.source))}, copy)
        module.init_cfg = ConfigDict(module.init_cfg, checkpoint=str(copy))
        self.hook = module.register_load_state_dict_pre_hook(self._watch)

    def _watch(self, module: nn.Module, state: State, prefix: str, *unused: Any) -> None:
        for name, value in under(state, prefix).items():
            if self.unfilled.get(name) == value.shape:
                del self.unfilled[name]

    def verify(self) -> None:
        self.hook.remove()
        name, unfilled = type(self.module).__name__, self.unfilled.keys()
        filled = self.layers - unfilled
        # A plug-in, such as a deformable offset, rightly stays new. A layer like those in the file does not.
        if len(filled) <= len(unfilled) or _kinds(filled) & _kinds(unfilled):
            raise UserError(
                f"The weights in {self.source} do not fit {name}: {len(unfilled)} of {len(self.layers)} "
                f"layers would stay unfilled, such as {min(unfilled)}. Check the file."
            )
        say(f"Loaded {len(filled)} layers of {name} from {self.source}.")
        if self.unfilled:
            warn(f"{len(self.unfilled)} layers of {name} start new, such as {next(iter(self.unfilled))}.")


def _kinds(names: Iterable[str]) -> set[str]:
    return {without_indices(name) for name in names}
