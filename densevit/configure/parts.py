"""Finds the parts of a config that depend on the data."""

from typing import Any

from mmengine import Config

from densevit.configure.overrides import datasets_in, dicts_in


def class_heads(model: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts whose `num_classes` is that of the data set."""
    others = [model.get("backbone"), model.get("rpn_head")]
    others += [part.get("semantic_head") for part in dicts_in(model)]
    skipped = {id(part) for part in dicts_in(others)}
    return [part for part in dicts_in(model) if "num_classes" in part and id(part) not in skipped]


def test_set_of(config: Config | dict[str, Any]) -> dict[str, Any]:
    """The options of the data set whose pipeline prepares images for prediction. Empty if there is none."""
    return next(iter(datasets_in(config.get("test_dataloader") or config.get("val_dataloader"))), {})


def replace_steps(config: Config, **types: str) -> None:
    """Puts our step, which takes no options, in place of each of the hosts' in every pipeline."""
    for step in dicts_in(list(config.values())):
        if isinstance(step.get("type"), str) and (ours := types.get(step["type"].rpartition(".")[2])):
            step.clear()
            step["type"] = ours


def import_densevit(config: Config) -> None:
    """Makes the hosts' own tools import densevit, which supplies mmcv's operations, before their models."""
    imports = (config.get("custom_imports") or {}).get("imports") or []
    imports = [imports] if isinstance(imports, str) else imports
    if "densevit" not in imports:
        config.custom_imports = dict(config.get("custom_imports") or {}, imports=["densevit", *imports])
