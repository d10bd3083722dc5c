"""A new run's first weights. Every file is read without running its code, and must fill what it is for."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from mmengine import Config, ConfigDict
from mmengine.dist import all_gather_object
from torch import nn

from densevit.checkpoints.bands import spread_colours
from densevit.checkpoints.filling import (
    BACKBONE_OF,
    Checkpoint,
    load_backbone,
    load_start,
    under,
    without_indices,
)
from densevit.checkpoints.format import first_difference
from densevit.checkpoints.normalisation import adopt_normalisation, set_normalisation
from densevit.checkpoints.published import is_published
from densevit.checkpoints.reading import State, mirrored, read_checkpoint, weights_in
from densevit.checkpoints.statements import meta_of
from densevit.configure.overrides import datasets_in, is_pretrained
from densevit.console import say, warn
from densevit.engine.training.resuming import Resumption
from densevit.engine.training.teaching import Origin, Settings, Teaching
from densevit.engine.training.twins import class_tensors, thaw
from densevit.errors import UserError
from densevit.models.backbones.base import Backbone
from densevit.models.build import scope_of
from densevit.trained.naming import metainfo_of, stated_classes
from densevit.transfer import DownloadError, Gone


def start(model: Any, config: Config, resumed: Resumption | None) -> Origin:
    """Comes before DDP and the optimiser, which must find what a teacher adds to the model."""
    has_weights = config.get("load_from") or _pretrained_parts(model)
    origin = _fill(model, config, resumed)
    if resumed.meta.get("thawed") if resumed else isinstance(origin, Teaching) or not has_weights:
        origin.thawed = thaw(model, config)
    return origin


def _fill(model: Any, config: Config, resumed: Resumption | None) -> Origin:
    settings = Settings(**(config.get("distil") or {}))
    if resumed:  # before a weight average copies the model
        adopt_normalisation(model, resumed.path, resumed.checkpoint)
        if "projectors" in resumed.checkpoint:
            return Teaching(model, config, settings)
        return Origin(resumed.meta.get("distilled_from"))
    source = config.get("load_from")
    if source and settings.when == "always":
        raise UserError(f"The config has both load_from={source} and distil.when='always'. Remove one.")
    if source and config.get("load_from_optional") and _cannot_be_had(model, source):
        source = None
    if settings.when == "always" or (settings.when == "gone" and not source and _published_is_gone(model)):
        _randomise(model)
        return Teaching(model, config, settings)
    return Origin(initialise(model, source, config))


def initialise(model: Any, source: str | None, config: Config | None = None) -> str | None:
    """Random values, and then `source`; without it, the files that the parts' `init_cfg` name.

    Returns the files' `distilled_from`, which stays true of whatever is trained from them.
    """
    if source:
        _randomise(model)
        checkpoint = read_checkpoint(file := str(source).removeprefix(BACKBONE_OF))
        if file == str(source):
            load_start(
                model, file, checkpoint, _for_other_classes(model, config, file, checkpoint) if config else ()
            )
        else:
            adopt_normalisation(model, file, checkpoint)
            load_backbone(model.backbone, file, checkpoint)
        return meta_of(checkpoint).get("distilled_from")
    parts, distilled_from = _pretrained_parts(model), None
    for part in parts:
        if (file := part.init_cfg["checkpoint"]) == "imagenet" and isinstance(part, Backbone):
            set_normalisation(model, part.published().source, vars(part.published()))
        else:
            adopt_normalisation(model, file, checkpoint := read_checkpoint(file))
            distilled_from = distilled_from or meta_of(checkpoint).get("distilled_from")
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
    return distilled_from


def _pretrained_parts(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_pretrained(getattr(module, "init_cfg", None))]


def _randomise(model: Any) -> None:
    for part in _pretrained_parts(model):
        part.init_cfg = None  # so that nothing is downloaded
    model.init_weights()


def _cannot_be_had(model: Any, source: str) -> bool:
    """Whether to do without the published model that `init` chose. `--pretrained` leaves no other start."""
    if not (is_published(str(source)) and _pretrained_parts(model)):
        return False
    cause = None
    try:
        read_checkpoint(source)
    except DownloadError as error:
        cause = error.cause
    if cause := next(filter(None, all_gather_object(cause)), None):
        warn(f"{cause} Only the backbone starts trained. If you have a copy, give it with --pretrained PATH.")
    return bool(cause)


def _published_is_gone(model: Any) -> bool:
    """The same on every process. An address that the user gave may be mistyped, so it does not count."""
    backbone: Any = getattr(model, "backbone", None)
    if _pretrained_parts(model) != [backbone] or backbone.init_cfg["checkpoint"] != "imagenet":
        return False
    cause = None
    try:
        if isinstance(backbone, Backbone):
            read_checkpoint(mirrored(backbone.published().source))
    except Gone as error:
        cause = error.cause
    if cause := next(filter(None, all_gather_object(cause)), None):
        warn(f"{cause} If you have a copy, give it with --pretrained PATH.")
    return bool(cause)


def _for_other_classes(model: Any, config: Config, source: str, checkpoint: Checkpoint) -> set[str]:
    """The class layers, if the file names as many classes as the data has, but not the same in that order."""
    with scope_of(config):
        classes = (
            metainfo_of(next(iter(datasets_in(config.get("train_dataloader"))), {})).get("classes") or ()
        )
    trained = stated_classes(meta_of(checkpoint), source, len(classes)) or ()
    differ = len(trained) == len(classes) and first_difference(trained, classes) is not None
    return class_tensors(model, config) if differ else set()


class _HostLoad:
    """Lets a host's module convert and load its own weights, from a copy that holds only tensors."""

    def __init__(self, module: Any, copy: Path) -> None:
        self.module = module
        self.source = module.init_cfg["checkpoint"]
        self.unfilled = {name: p.shape for name, p in module.named_parameters() if p.ndim > 1}
        self.layers = set(self.unfilled)
        torch.save({"state_dict": spread_colours(module, weights_in(read_checkpoint(self.source)))}, copy)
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
