"""Builds the model of a config, outside a Runner."""

from copy import deepcopy

from mmengine import Config
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope


def build_model(config: Config) -> BaseModel:
    """The model for one process, on the CPU. No weights are loaded or downloaded."""
    model = deepcopy(config.model)  # the hosts write into the dicts that they are given
    if "data_preprocessor" in config:
        model.setdefault("data_preprocessor", config.data_preprocessor)
    with DefaultScope.overwrite_default_scope(config.get("default_scope")):
        return revert_sync_batchnorm(MODELS.build(model))
