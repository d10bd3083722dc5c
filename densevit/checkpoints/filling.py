"""Fills models from checkpoints of any known layout, and verifies that they were filled.

A module takes part through two optional methods: `convert_weights(state)`, which turns a foreign layout
into its own and leaves its own alone, and `may_stay_new(key)`, for tensors that foreign files lack.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from densevit.checkpoints.bands import spread_colours
from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.queries import keep_queries
from densevit.checkpoints.reading import Source, State, read_checkpoint, weights_in
from densevit.console import say
from densevit.errors import UserError

Checkpoint = Mapping[str, Any]
BACKBONE_OF = "backbone:"  # before a source of starting weights, takes only its backbone


@dataclass
class StateMatch:
    """How the tensors of a file, once converted, fit a module."""

    own: State
    given: State
    optional: set[str]

    @property
    def matched(self) -> list[str]:
        return [key for key in self.own if key in self.given and self.given[key].shape == self.own[key].shape]

    @property
    def mismatched(self) -> list[str]:
        return [key for key in self.own if key in self.given and self.given[key].shape != self.own[key].shape]

    @property
    def unexpected(self) -> list[str]:
        return [key for key in self.given if key not in self.own]

    def state(self) -> State:
        """A complete state dict: the file's tensors where they fit, and the module's own elsewhere."""
        return self.own | {key: self.given[key] for key in self.matched}

    def fault(self, may_differ: Iterable[str] = ()) -> str | None:
        """Why the file cannot stand for the module, if it cannot."""
        if not self.matched:
            return f"none of the {len(self.own)} tensors is there, so they belong to another model"
        if wrong := [key for key in self.mismatched if key not in may_differ]:
            key = wrong[0]
            return (
                f"they are for another size of the model: {len(wrong)} tensors differ in shape, such as "
                f"{key} ({list(self.given[key].shape)} in the file, {list(self.own[key].shape)} in the model)"
            )
        if missing := [key for key in self.own if key not in self.given and key not in self.optional]:
            return (
                f"{len(missing)} of {len(self.own)} tensors would stay unfilled, such as {missing[0]}, "
                "so they are incomplete or for another size of the model"
            )
        # Unused layers that differ from one of ours only by an index are blocks of a deeper model.
        layers = {without_indices(key) for key, value in self.own.items() if value.ndim > 1}
        if deeper := [key for key in self.unexpected if without_indices(key) in layers]:
            return f"they are for another size of the model, with more blocks, such as {deeper[0]}"
        return None


def match_state(module: nn.Module, state: State) -> StateMatch:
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
    return StateMatch(own, state, optional)


def under(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def load_backbone(backbone: nn.Module, source: Source, checkpoint: Checkpoint | None = None) -> None:
    """Fills a backbone from a file that holds it under any prefix, such as a classifier or a detector."""
    state = weights_in(checkpoint or read_checkpoint(source))
    prefixes, state = _backbone_prefixes(backbone, state), spread_colours(backbone, state)
    matches = [match_state(backbone, under(state, prefix)) for prefix in prefixes]
    result = max(matches, key=lambda candidate: (len(candidate.matched), len(candidate.mismatched)))
    name = type(backbone).__name__
    if fault := result.fault():
        raise UserError(f"The weights in {source} do not fit {name}: {fault}. Check the file and `arch`.")
    _apply(backbone, result, source, name)


def load_model(model: nn.Module, source: Source, checkpoint: Checkpoint | None = None) -> None:
    """Fills every tensor that prediction uses. An auxiliary head that the file lacks is removed."""
    checkpoint = checkpoint or read_checkpoint(source)
    result = match_state(model, weights_in(checkpoint))
    if _auxiliary_keys(result.own) and not _auxiliary_keys(result.given):
        model.auxiliary_head = None  # type: ignore[assignment]
        result.own = model.state_dict()
    if fault := result.fault():
        raise UserError(
            f"The weights in {source} do not fit: {fault}. Use the config they were trained with."
        )
    _apply(model, result, source, "the model")
    adopt_normalisation(model, source, checkpoint)


def load_start(
    model: nn.Module, source: Source, checkpoint: Checkpoint | None = None, renewed: Collection[str] = ()
) -> None:
    """Starts training from a file: this model, perhaps for other classes, or another model's backbone.

    `renewed` are the keys of class layers that mean other classes in the file, though their shapes fit.
    """
    checkpoint = checkpoint or read_checkpoint(source)
    adopt_normalisation(model, source, checkpoint)
    result = match_state(model, spread_colours(model, weights_in(checkpoint)))
    result.given |= keep_queries(model, result.given)
    # Class layers, and no others, differ only in their number of outputs.
    class_layers = [
        key
        for key in result.mismatched
        if not key.startswith("backbone.") and result.given[key].shape[1:] == result.own[key].shape[1:]
    ]
    if stale := [key for key in result.matched if key in renewed]:
        class_layers += stale
        result.given = {key: value for key, value in result.given.items() if key not in renewed}
        result.optional.update(stale)
    new_masks = not _mask_keys(result.given) and _mask_keys(result.own)
    result.optional.update(new_masks or ())
    auxiliary = _auxiliary_keys(result.own)
    if new_head := not auxiliary <= {*result.matched, *class_layers, *result.optional}:
        result.given = {key: result.given[key] for key in result.given.keys() - _auxiliary_keys(result.given)}
        result.optional |= auxiliary
        class_layers = [key for key in class_layers if key not in auxiliary]
    if fault := result.fault(may_differ=class_layers):
        if _is_same_architecture(result):
            raise UserError(
                f"The weights in {source} are for a model like this one, but do not fit: {fault}. Use the "
                "config that they were trained with, or take only their backbone with "
                f"--pretrained {BACKBONE_OF}{source}"
            )
        load_backbone(model.get_submodule("backbone"), source, checkpoint)
        say("The file does not hold the rest of this model, which starts new.")
        return
    _apply(model, result, source, "the model")
    if new_head:
        say("The file does not hold this auxiliary head, which starts new.")
    if new_masks:
        say("The file holds no mask head, so that starts new.")
    if class_layers:
        layers = ", ".join(dict.fromkeys(key.rpartition(".")[0] for key in class_layers))
        say(f"The file is for other classes, so only the class layers are new: {layers}.")


def _is_same_architecture(result: StateMatch) -> bool:
    """Whether the backbone fits, and beside it one side has no kind of layer that the other lacks."""
    if StateMatch(_part(result.own, True), _part(result.given, True), result.optional).fault():
        return False
    own, given = (
        {
            without_indices(key)
            for key, value in _part(state, False).items()
            if value.ndim > 1 and key not in result.optional
        }
        for state in (result.own, result.given)
    )
    return len(own & given) > 1 and (own <= given or given <= own)  # a lone class layer says nothing


def _part(state: State, is_backbone: bool) -> State:
    return {key: value for key, value in state.items() if key.startswith("backbone.") == is_backbone}


def _mask_keys(state: State) -> set[str]:
    return {key for key in state if key.startswith(("mask_head.", "roi_head.mask_head."))}


def _auxiliary_keys(state: State) -> set[str]:
    """Those of mmseg's second head, which only training uses and which deployed files often lack."""
    return {key for key in state if key.startswith("auxiliary_head.")}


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


def _apply(module: nn.Module, result: StateMatch, source: Source, name: str) -> None:
    for key in result.matched:  # a sum is quicker than a test of each value
        if not result.given[key].sum(dtype=torch.float32).isfinite() and not key.endswith("_mask"):
            raise UserError(
                f"{source} holds NaN or infinite weights, such as {key}: its training diverged. "
                "Use an earlier checkpoint."
            )
    module.load_state_dict(result.state())
    filled = len(result.matched)
    say(
        f"Loaded {filled} tensors of {name} from {source} "
        f"({len(result.own) - filled} new, {len(result.unexpected)} in the file unused)."
    )


def without_indices(key: str) -> str:
    """The same for a layer in every block and stage."""
    return re.sub(r"\d+", "", key)
