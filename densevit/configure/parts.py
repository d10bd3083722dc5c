"""Finds the parts of a config."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from typing import Any

from mmengine import Config

from densevit.configure.overrides import datasets_in, dicts_in, split_datasets
from densevit.errors import UserError

_INFERENCERS_LOADER = dict(type="LoadImageFromFile", _scope_="densevit")  # which is densevit.LoadImage
_VISUALISERS = dict(mmdet="DetLocalVisualizer", mmseg="SegLocalVisualizer")


def as_list(parts: Any) -> list[Any]:
    """The hosts take one part, a list of them or None."""
    return list(parts) if isinstance(parts, list | tuple) else [parts] if parts else []


def require_parts(config: Config, *keys: str) -> None:
    if missing := " or ".join(key for key in keys if not config.get(key)):
        name = config.filename or "The config"
        raise UserError(f"{name} has no {missing}. Use a whole config, not one of its bases.")


@cache
def arguments_of(kind: Any) -> Mapping[str, Any]:
    """The arguments of a part's class and of its base classes, each with its default or None."""
    found: dict[str, Any] = {}
    for owner in getattr(kind, "__mro__", [object])[:-1]:
        for each in [*inspect.signature(owner.__init__).parameters.values()][1:]:
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                found.setdefault(each.name, None if each.default is each.empty else each.default)
    return found


def class_counts(config: Config | dict[str, Any]) -> list[tuple[dict[str, Any], str, Any]]:
    """Each part of the model that is sized for the data's classes, its key for that, and the value in force.

    A model names its own argument in a class attribute, `class_argument`. The hosts' models cannot.
    """
    from densevit.models.build import model_class  # reading a config does not otherwise wait for torch

    model = config.get("model") or {}
    if key := getattr(kind := model_class(config, model), "class_argument", None):
        return [(model, key, model.get(key, arguments_of(kind).get(key)))]
    return [(head, "num_classes", head["num_classes"]) for head in class_heads(model)]


def class_heads(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts whose `num_classes` is that of the data set, by the convention of mmdet and mmseg."""
    others = [model.get("backbone"), model.get("rpn_head")]
    others += [part.get("semantic_head") for part in dicts_in(model)]
    skipped = {id(part) for part in dicts_in(others)}
    return [part for part in dicts_in(model) if "num_classes" in part and id(part) not in skipped]


def test_set_of(config: Config | dict[str, Any]) -> dict[str, Any]:
    """The options of the data set whose pipeline prepares images for prediction. Empty if there is none."""
    return next(iter(datasets_in(config.get("test_dataloader") or config.get("val_dataloader"))), {})


def type_name(part: dict[str, Any]) -> str:
    """Without its scope."""
    return str(part.get("type", "")).rpartition(".")[2]


def steps_for_testing(config: Config) -> list[dict[str, Any]]:
    """Those of validation, testing and test-time augmentation, inner ones too."""
    pipelines = [dataset.get("pipeline") for dataset in split_datasets(config, "val", "test")]
    return list(dicts_in([*pipelines, config.get("tta_pipeline")]))


def image_loaders(config: Any) -> list[dict[str, Any]]:
    """Each `densevit.LoadImage` step, anywhere in a config."""
    return list(filter(_is_our_loader, dicts_in(list(config.values()))))


def _is_our_loader(step: dict[str, Any]) -> bool:
    is_respelt = all(step.get(key) == value for key, value in _INFERENCERS_LOADER.items())
    return is_respelt or step.get("type") == "densevit.LoadImage"


def admit_inferencers(config: Config) -> None:
    """Gives a config what DetInferencer and MMSegInferencer look for: a loader's name and a visualiser."""
    if kind := _VISUALISERS.get(config.get("default_scope")):
        config.setdefault("visualizer", dict(type=kind, vis_backends=[dict(type="LocalVisBackend")]))
        for step in image_loaders({key: config.get(key) for key in ("val_dataloader", "test_dataloader")}):
            step.update(_INFERENCERS_LOADER)
        config.test_pipeline = deepcopy(test_set_of(config)["pipeline"])  # mmseg's inference_model reads this


def image_kind_of(config: Config | dict[str, Any]) -> dict[str, Any] | None:
    """The `image_kind` by which prediction reads images."""
    return next((step.get("kind") for step in image_loaders(test_set_of(config))), None)


def replace_steps(config: Config | dict[str, Any], **types: str) -> None:
    """Puts our step, which takes no options, in place of each of the hosts' in every pipeline."""
    for step in dicts_in(list(config.values())):
        if not _is_our_loader(step) and (ours := types.get(type_name(step))):
            step.clear()
            step["type"] = ours


def import_densevit(config: Config) -> None:
    """Makes the hosts' own tools import densevit, which supplies mmcv's operations, before their models."""
    imports = as_list((config.get("custom_imports") or {}).get("imports"))
    if "densevit" not in imports:
        config.custom_imports = dict(config.get("custom_imports") or {}, imports=["densevit", *imports])
