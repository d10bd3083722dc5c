"""Builds the model of a config, outside a Runner."""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from typing import Any

from mmengine import Config
from mmengine.model import BaseModel, revert_sync_batchnorm
from mmengine.registry import MODELS, DefaultScope, Registry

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


def for_one_process(options: Any) -> Any:
    """A model's options with torch's SyncBN for mmcv's, which cannot be built without a process group."""
    if isinstance(options, list | tuple):
        return type(options)(map(for_one_process, options))
    if not isinstance(options, dict):
        return options
    if options.get("type") == "MMSyncBN":
        kept = {key: value for key, value in options.items() if key not in ("group", "stats_mode")}
        return type(options)(kept, type="SyncBN")
    return type(options)({key: for_one_process(value) for key, value in options.items()})


def build_part(part: Any, registry: Registry) -> Any:
    """A part that a config describes, or that the caller has built already."""
    return registry.build(dict(part)) if isinstance(part, Mapping) else part


def build_model(config: Config) -> BaseModel:
    """The model for one process, on the CPU. No weights are loaded or downloaded."""
    model = deepcopy(config.model)  # the hosts write into the dicts that they are given
    if "data_preprocessor" in config:
        model.setdefault("data_preprocessor", config.data_preprocessor)
    with scope_of(config):
        return revert_sync_batchnorm(MODELS.build(for_one_process(model)))
