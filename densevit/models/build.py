"""Builds the model of a config, outside a Runner."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

from mmengine import Config
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope

from densevit.console import log_to_file
from densevit.errors import UserError


@contextmanager
def building(part: str) -> Iterator[None]:
    """What a constructor raises here comes from the config: a misspelt type or key, or a wrong value."""
    try:
        yield
    except (AssertionError, KeyError, TypeError, ValueError, OSError, ImportError) as error:
        log_to_file(traceback.format_exc())
        raise UserError(f"Could not build the config's {part}: {type(error).__name__}: {error}") from error


def scope_of(config: Config) -> AbstractContextManager[None]:
    """The context in which the config's names resolve."""
    return DefaultScope.overwrite_default_scope(config.get("default_scope"))


def model_class(config: Config, options: Mapping[str, Any]) -> Any:
    """The class of a part of the config's model, for what it says of itself. None if there is none."""
    with MODELS.switch_scope_and_registry(config.get("default_scope")) as registry:
        return registry.get(kind) if isinstance(kind := options.get("type"), str) else kind


def build_model(config: Config) -> BaseModel:
    """The model for one process, on the CPU. No weights are loaded or downloaded."""
    model = deepcopy(config.model)  # the hosts write into the dicts that they are given
    if "data_preprocessor" in config:
        model.setdefault("data_preprocessor", config.data_preprocessor)
    with scope_of(config):
        return revert_sync_batchnorm(MODELS.build(model))
