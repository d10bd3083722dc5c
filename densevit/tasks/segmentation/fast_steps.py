"""Runs our subclasses of mmseg's training steps in any config that names the stock ones."""

from copy import deepcopy
from typing import Any

from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.registry import TRANSFORMS


def with_fast_steps(config: Config) -> dict[str, Any]:
    """A copy of the config's `train_dataloader` that gives the model the same samples with less work."""
    from mmseg.registry import TRANSFORMS as STOCK

    loader = deepcopy(config.train_dataloader)
    if any(part.get("_scope_", "mmseg") != "mmseg" for part in dicts_in(loader)):
        return loader  # its names may be another's
    widens = (config.model.get("data_preprocessor") or {}).get("type") == "densevit.SegDataPreProcessor"
    for step in dicts_in(loader):
        if not isinstance(name := step.get("type"), str):
            continue
        ours = TRANSFORMS.own(name.removeprefix("mmseg."))
        if ours and ours.__base__ is STOCK.get(name):  # a user may have registered another under its name
            step["type"] = f"densevit.{ours.__name__}"
        if widens and step["type"] == "densevit.PackSegInputs":
            step.setdefault("byte_labels", True)
    return loader
