"""Holds a config to what a file says of its model: much changes a result without changing a shape."""

import re
import textwrap
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from mmengine import Config

from densevit.checkpoints.reading import Source, weights_in
from densevit.checkpoints.statements import repository_file, stored_config
from densevit.configure.merging import bare
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import arguments_of, image_kind_of, image_loaders, replace_steps, test_set_of
from densevit.console import warn
from densevit.data.image_kind import ImageKind
from densevit.errors import UserError
from densevit.tasks import task_of
from densevit.trained.conventions import follow_conventions
from densevit.trained.vetting import MODEL, registered, vetted

# Arguments that only training reads, or that the weights' shapes vouch for. The config's values stand.
_IGNORED = re.compile(
    r"type|_scope_|num_classes|init_cfg|pretrained|train_cfg|auxiliary(_head)?|loss.*|criterion|sampler|.*drop.*"
    r"|frozen_stages|norm_eval|with_cp|requires_grad|momentum|ignore_index|size|(seg|mask)_pad_val.*|pad_mask"
    r"|pad_seg|batch_augments|erasing|mixup|cutmix|label_smoothing|distillation|zero_head|(eval_)?teacher.*"
)
# Arguments that a user may change for testing.
_TEST_SETTINGS = re.compile(r"test_cfg|(pad_)?size_divisor|threshold|im(age|g)_size")
# Steps that set an image's size, or that read or pack it. Any other changes the pixels' values.
_GEOMETRY = re.compile(r"(\w+\.)?(.*(Resize|Pad|Crop|Flip|Aug|View).*|(Load|Pack).*)")


def reconcile(config: Config, checkpoint: Mapping[str, Any], source: Source) -> tuple[list[str], list[str]]:
    """Edits the config. Returns words for each setting overruled, and for each change that may stand."""
    scope, stored = config.get("default_scope"), stored_config(checkpoint)
    comparison, own = _Comparison(source, scope), _model_of(config)
    if stored:
        if task_of(Config(dict(default_scope=str(stored.get("default_scope"))))) is not task_of(config):
            raise UserError(f"{source} is for another task than the config. Give the weights alone.")
        comparison.compare(own, _model_of(stored), "model")
        comparison.compare_kinds(config, image_kind_of(stored))
        comparison.compare_pipelines(*(test_set_of(side).get("pipeline") for side in (config, stored)))
    elif follow := getattr(comparison.kind(own), "follow_transformers", None):
        stated = deepcopy(own)
        follow(stated, repository_file(source, "config.json"))
        comparison.compare(own, stated, "model")
    else:
        follow_conventions(config, own, weights_in(checkpoint))
    return comparison.overruled, comparison.changed


def contradictions(config: Config, checkpoint: Mapping[str, Any], source: Source) -> list[str]:
    """What `reconcile` would overrule in the model. The config stays as it is."""
    comparison = _Comparison(source, config.get("default_scope"))
    if stored := stored_config(checkpoint):
        comparison.compare(_model_of(deepcopy(config)), _model_of(stored), "model")
    return comparison.overruled


@dataclass
class _Comparison:
    source: Source
    scope: str | None
    overruled: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)

    def kind(self, part: Mapping[str, Any]) -> Any:
        """A part's class, if it is a registered one."""
        name = part.get("type")
        found = registered(name, self.scope, MODEL) if isinstance(name, str) else name
        return found if isinstance(found, type) else None

    def compare(self, own: dict[str, Any], stated: dict[str, Any], path: str) -> None:
        if _same(own, stated):
            return
        alike = self._take_the_same_arguments(own, stated)
        unset: dict[str, Any] = dict.fromkeys([*stated, *own])
        in_force = [{**unset, **arguments_of(self.kind(side)), **side} for side in (own, stated)]
        for key in unset:
            mine, theirs = (side[key] for side in in_force)
            # A mean and a deviation come with the weights, since training may have adopted other ones.
            is_ignored = _IGNORED.fullmatch(str(key)) or (key in ("mean", "std") and mine and theirs)
            if is_ignored or _same(mine, theirs):
                continue
            are_parts = all(isinstance(side.get(key), dict) for side in (own, stated))
            if _TEST_SETTINGS.fullmatch(str(key)):
                if alike:
                    self._note_changes(mine, theirs, f"{path}.{key}")
            elif are_parts and self._are_comparable(mine, theirs):
                self.compare(mine, theirs, f"{path}.{key}")
            elif alike:  # another implementation has other arguments, and its converter vouches for it
                self._overrule(own, stated, key, f"{path}.{key} is {_shown(mine)} in the config", theirs)

    def compare_kinds(self, config: Config, stated: Any) -> None:
        """A model of ordinary pictures may be told how other images become such. Any other knows its own."""
        own = image_kind_of(config)
        if _same(*(kind and dict(kind, blanks=0) for kind in (own, stated))):
            return
        what = f"image_kind is {_shown(own)} in the config, but {self.source} was trained"
        if not stated and (kind := ImageKind.of(own)) and kind.channels == 3:
            warn(f"{what} on ordinary pictures. The config's is used.")
            return
        replace_steps(config, LoadImageFromFile="densevit.LoadImage")
        for step in image_loaders(config):
            step["kind"] = vetted(stated, self.scope, MODEL)
        self.overruled.append(f"{what} with {_shown(stated)}")

    def compare_pipelines(self, own: Any, stated: Any) -> None:
        if not own or not stated:
            return
        steps = [[step for step in dicts_in(side) if "type" in step] for side in (own, stated)]
        mine, theirs = ([_settings(step) for step in side if _changes_values(step)] for side in steps)
        if mine != theirs:
            raise UserError(
                f"The config's test pipeline treats pixels with {_shown(mine or None)}, and {self.source} "
                f"expects {_shown(theirs or None)}. Give the weights alone, or mend the pipeline."
            )
        mine, theirs = (
            [_settings(s) for s in side if not re.search("Load|Pack", str(s["type"]))] for side in steps
        )
        if mine != theirs:
            self.changed.append(f"The test pipeline has {_shown(mine)}; {self.source} has {_shown(theirs)}.")

    def _take_the_same_arguments(self, own: dict[str, Any], stated: dict[str, Any]) -> bool:
        names = {str(part.get("type")).replace("SyncBN", "BN") for part in (own, stated)}
        if len(names) == 1 or "None" in names:  # "None" is a part whose type is left to its owner
            return True
        one, other = map(self.kind, (own, stated))
        return bool(one and other and (issubclass(one, other) or issubclass(other, one)))

    def _are_comparable(self, own: dict[str, Any], stated: dict[str, Any]) -> bool:
        """Two unrelated components of the hosts, such as activations, compute different things."""
        kinds = map(self.kind, (own, stated))
        from_hosts = all(kind and kind.__module__.startswith(("mm", "torch.")) for kind in kinds)
        return not from_hosts or self._take_the_same_arguments(own, stated)

    def _overrule(self, own: dict[str, Any], stated: dict[str, Any], key: str, what: str, value: Any) -> None:
        what = f"{what}, but {self.source} was trained with {_shown(value)}"
        own.pop(key, None)
        if key in stated:
            try:
                own[key] = vetted(value, self.scope, MODEL, key)
            except UserError as error:
                raise UserError(f"{what}. Use the config that it was trained with.") from error
        self.overruled.append(what)

    def _note_changes(self, mine: Any, theirs: Any, path: str) -> None:
        if isinstance(mine, dict) and isinstance(theirs, dict):
            for key in dict.fromkeys([*mine, *theirs]):
                self._note_changes(mine.get(key), theirs.get(key), f"{path}.{key}")
        elif not _same(mine, theirs):
            self.changed.append(f"{path} is {_shown(mine)}; {self.source} has {_shown(theirs)}.")


def _model_of(config: Any) -> dict[str, Any]:
    """The model inside any that augments its tests, with the preprocessor that it will get."""
    model = config["model"].get("module") or config["model"]
    if config.get("data_preprocessor"):
        model.setdefault("data_preprocessor", config["data_preprocessor"])
    return model


def _changes_values(step: Mapping[str, Any]) -> bool:
    return not _GEOMETRY.fullmatch(str(step["type"])) or step.get("color_type", "color") != "color"


def _settings(step: Mapping[str, Any]) -> Any:
    options = {key: value for key, value in step.items() if key != "transforms"}
    return bare(dict(options, type=str(step["type"]).rpartition(".")[2]))


def _same(one: Any, other: Any) -> bool:
    return bare(one) == bare(other)


def _shown(value: Any) -> str:
    return textwrap.shorten(repr(bare(value)), 200, placeholder=" ...")
