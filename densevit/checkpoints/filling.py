"""Fills models from checkpoints of any known layout, and verifies that they were filled.

A module takes part through two optional methods: `convert_weights(state)`, which turns a foreign layout
into its own and leaves its own alone, and `may_stay_new(key)`, for tensors that foreign files lack.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.reading import Source, State, read_checkpoint, weights_in
from densevit.console import say
from densevit.errors import UserError


@dataclass
class Fit:
    """How the tensors of a file, once converted, fit a module."""

    own: State
    given: State
    optional: set[str]

    @property
    def filled(self) -> list[str]:
        return [key for key in self.own if key in self.given and self.given[key].shape == self.own[key].shape]

    @property
    def misshapen(self) -> list[str]:
        return [key for key in self.own if key in self.given and self.given[key].shape != self.own[key].shape]

    @property
    def missing(self) -> list[str]:
        return [key for key in self.own if key not in self.given and key not in self.optional]

    @property
    def unused(self) -> list[str]:
        return [key for key in self.given if key not in self.own]

    @property
    def deeper(self) -> list[str]:
        """Unused layers that differ from one of ours only by an index: blocks of a deeper model."""
        patterns = {without_indices(key) for key, value in self.own.items() if value.ndim > 1}
        return [key for key in self.unused if without_indices(key) in patterns]

    def state(self) -> State:
        """A complete state dict: the file's tensors where they fit, and the module's own elsewhere."""
        return self.own | {key: self.given[key] for key in self.filled}

    def fault(self, may_differ: Iterable[str] = ()) -> str | None:
        """Why the file cannot stand for the module, if it cannot."""
        if not self.filled:
            return f"none of the {len(self.own)} tensors is there, so they belong to another model"
        if wrong := [key for key in self.misshapen if key not in may_differ]:
            key = wrong[0]
            return (
                f"they are for another size of the model: {len(wrong)} tensors differ in shape, such as "
                f"{key} ({list(self.given[key].shape)} in the file, {list(self.own[key].shape)} in the model)"
            )
        if missing := self.missing:
            return (
                f"{len(missing)} of {len(self.own)} tensors would stay unfilled, such as {missing[0]}, "
                "so they are incomplete or for another size of the model"
            )
        if deeper := self.deeper:
            return f"they are for another size of the model, with more blocks, such as {deeper[0]}"
        return None


def fit(module: nn.Module, state: State) -> Fit:
    """Converts `state`, with the converters of the module and of those inside it, and compares."""
    own = module.state_dict()
    optional = {key for key in own if key.endswith("num_batches_tracked")}
    for name, part in module.named_modules():
        prefix = f"{name}." if name else ""
        if callable(convert := getattr(part, "convert_weights", None)):  # a flag in mmdet's Swin
            converted = {prefix + key: value for key, value in convert(under(state, prefix)).items()}
            state = {key: value for key, value in state.items() if not key.startswith(prefix)} | converted
        if may_stay_new := getattr(part, "may_stay_new", None):
            optional |= {prefix + key for key in under(own, prefix) if may_stay_new(key)}
    return Fit(own, state, optional)


def under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_backbone(backbone: nn.Module, source: Source) -> None:
    """Fills a backbone from a file that holds it under any prefix, such as a classifier or a detector."""
    _fill_backbone(backbone, weights_in(read_checkpoint(source)), source)


def load_model(model: nn.Module, source: Source) -> dict[str, Any]:
    """Fills every tensor of a model, for testing and prediction. Returns the checkpoint."""
    checkpoint = read_checkpoint(source)
    result = fit(model, weights_in(checkpoint))
    if fault := result.fault():
        raise UserError(
            f"The weights in {source} do not fit: {fault}. Use the config they were trained with."
        )
    _apply(model, result, source, "the model")
    adopt_normalisation(model, source, checkpoint)
    return checkpoint


def load_start(model: nn.Module, source: Source) -> None:
    """Starts training from a file: a whole model, perhaps for other classes, or else its backbone alone."""
    checkpoint = read_checkpoint(source)
    adopt_normalisation(model, source, checkpoint)
    state = weights_in(checkpoint)
    result = fit(model, state)
    # Class layers, and no others, differ only in their number of outputs.
    class_layers = [
        key
        for key in result.misshapen
        if not key.startswith("backbone.") and result.given[key].shape[1:] == result.own[key].shape[1:]
    ]
    if result.fault(may_differ=class_layers):
        _fill_backbone(model.get_submodule("backbone"), state, source)
        say("The file does not hold the rest of this model, which starts new.")
        return
    _apply(model, result, source, "the model")
    if class_layers:
        layers = ", ".join(dict.fromkeys(key.rpartition(".")[0] for key in class_layers))
        say(f"The file is for other classes, so only the class layers are new: {layers}.")


def _fill_backbone(backbone: nn.Module, state: State, source: Source) -> None:
    fits = [fit(backbone, under(state, prefix)) for prefix in _backbone_prefixes(backbone, state)]
    result = max(fits, key=lambda candidate: (len(candidate.filled), len(candidate.misshapen)))
    name = type(backbone).__name__
    if fault := result.fault():
        raise UserError(f"The weights in {source} do not fit {name}: {fault}. Check the file and `arch`.")
    _apply(backbone, result, source, name)


def _backbone_prefixes(backbone: nn.Module, state: State) -> list[str]:
    """Where a backbone may begin: somewhere above a layer that reads RGB, or above our first tensor."""
    first = next(iter(backbone.state_dict()))
    anchors = [
        key.split(".") for key, value in state.items() if value.shape[1:2] == (3,) or key.endswith(first)
    ]
    prefixes = [
        "".join(f"{part}." for part in path[:depth]) for path in anchors for depth in range(len(path))
    ]
    return list(dict.fromkeys(["", *prefixes]))


def _apply(module: nn.Module, result: Fit, source: Source, name: str) -> None:
    module.load_state_dict(result.state())
    filled = len(result.filled)
    say(
        f"Loaded {filled} tensors of {name} from {source} "
        f"({len(result.own) - filled} new, {len(result.unused)} in the file unused)."
    )


def without_indices(key: str) -> str:
    """The same for a layer in every block and stage."""
    return re.sub(r"\d+", "", key)
