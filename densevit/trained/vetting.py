"""Makes the config in a stranger's file safe to build from.

Even as plain data a config can act. mmengine imports `custom_imports` and calls any dotted `type`; mmcv
evaluates the `type` of an NMS; some components download, unpickle or run the files that they name; metrics
and hooks write where they are told. So only the model and its data are kept, made of registered components
and plain words.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Any

from mmengine import Config

from densevit.checkpoints.reading import Source
from densevit.configure.parts import test_set_of
from densevit.errors import UserError

MODEL, DATA = ("MODELS", "TASK_UTILS"), ("DATASETS", "TRANSFORMS", "DATA_SAMPLERS", "FUNCTIONS")
_SCOPES = ("mmengine", "mmdet", "mmseg", "densevit")
_OPERATIONS = re.compile(r"(soft_)?nms|(Simple)?RoIAlign|(Modulated)?(Deform)?RoIPool(Pack)?")  # mmcv's
# Metrics that write nothing, once the options below are gone.
_METRICS = ("Accuracy", "IoUMetric", "CocoMetric", "CocoPanopticMetric", "LVISMetric", "VOCMetric")
_DROPPED = (
    *("init_cfg", "pretrained", "distillation", "backend_args", "file_client_args"),
    *("outfile_prefix", "output_dir", "collect_dir", "confusion_matrix", "format_only"),
)
# All those of mmdet 3.3 and mmseg 1.2 whose constructors read, download or evaluate what they are given.
_LOADING = (
    *("KnowledgeDistillationSingleStageDetector", "LAD", "BertModel", "ATSSVLFusionHead", "VPD"),
    *("TIMMBackbone", "CLIPTextEncoder", "AppearanceFreeLink", "CameraMotionCompensation"),
    *("RandomSamplingNegPos", "Albu", "InstaBoost"),
)
_FOR_PREDICTION = ("data_root", "ann_file", "source", "split", "metainfo", "pipeline")
_VARIABLES = ("data_root", "crop_size")
_WORDS = re.compile(r"([\w +,-]|\.\d)*")
# mmengine fetches URLs, and reads these formats with loaders that run code.
_UNSAFE_PATH = re.compile(r"://|(^|\.)(pkl|pickle|ya?ml)$")


def vetted_config(stored: dict[str, Any], source: Source, with_data: bool) -> Config:
    scope = stored.get("default_scope")
    try:
        if scope not in (None, *_SCOPES):
            raise UserError(f"is for {scope!r}")
        parts: dict[str, Sequence[str]] = dict.fromkeys(["model", "data_preprocessor"], MODEL)
        if with_data:
            parts |= dict(tta_model=MODEL, tta_pipeline=DATA)
            parts |= {f"{split}_dataloader": DATA for split in ("val", "test")}
            parts |= {f"{split}_evaluator": ("METRICS",) for split in ("val", "test")}
        values = {key: vetted(stored[key], scope, kinds) for key, kinds in parts.items() if stored.get(key)}
        if not with_data:
            own = {key: value for key, value in test_set_of(stored).items() if key in _FOR_PREDICTION}
            values["test_dataloader"] = vetted(dict(dataset=own), scope, DATA)
        # These are for options to change, as in the config's own file.
        values["test_pipeline"] = deepcopy(test_set_of(values).get("pipeline"))
        values |= {key: vetted(stored[key], scope, DATA, key, True) for key in _VARIABLES if key in stored}
    except (UserError, AttributeError, TypeError, KeyError) as error:
        fault = error if isinstance(error, UserError) else "is malformed"
        raise UserError(
            f"The config in {source} {fault}, so it is not used. If you trust the model, name its config "
            "first, and then the weights."
        ) from error
    if with_data:  # the analyses also use these, and say so if they must do without
        with suppress(UserError):
            values["train_dataloader"] = vetted(stored.get("train_dataloader"), scope, DATA)
        with suppress(KeyError, TypeError, ValueError):
            decay = float(stored["optim_wrapper"]["optimizer"]["weight_decay"])
            values["optim_wrapper"] = dict(optimizer=dict(weight_decay=decay))
    return Config(dict(values, default_scope=scope))


def vetted(value: Any, scope: str | None, kinds: Sequence[str], key: Any = None, paths: bool = False) -> Any:
    """A safe copy of the value of `key`, whose components are in the registries named `kinds`."""
    if paths and _is_text(key, value):
        return deepcopy(value)
    if isinstance(value, dict):
        paths = paths or key in ("dataset", "datasets") or kinds == ("METRICS",)
        return {k: vetted(v, scope, kinds, k, paths) for k, v in value.items() if k not in _DROPPED}
    if isinstance(value, list | tuple):
        return type(value)(vetted(item, scope, kinds, key, paths and key != "pipeline") for item in value)
    if not isinstance(value, str):
        return value
    name = value.rpartition(".")[2]
    if key == "_scope_":
        is_safe = value in _SCOPES
    elif key == "type" or not (paths or _WORDS.fullmatch(value.replace(".", "") if key == "name" else value)):
        is_allowed = name in _METRICS if kinds == ("METRICS",) else name not in _LOADING
        is_safe = bool(_OPERATIONS.fullmatch(value) or (is_allowed and registered(value, scope, kinds)))
    else:
        is_safe = not _UNSAFE_PATH.search(value)
    if not is_safe:
        raise UserError(f"has {key}={value[:80]!r}, which is unknown here or could run code or write files")
    return value


def _is_text(key: Any, value: Any) -> bool:
    """Class names, and a source: only our own readers open its files, and nothing is built from it."""
    if key == "classes":  # mmengine would take a lone string for a file
        return isinstance(value, list | tuple) and all(isinstance(name, str) for name in value)
    return key == "source" and isinstance(value, dict) and "type" not in value


def registered(name: str, scope: str | None, kinds: Sequence[str]) -> Any:
    """The component of this name, or None. Unlike a registry's `get`, this imports nothing that it names."""
    prefix, _, name = name.rpartition(".")
    scopes = [found for found in ([prefix] if prefix else [scope, "mmengine"]) if found in _SCOPES]
    modules = [import_module(f"{found}.registry") for found in scopes]
    registries = [getattr(module, kind) for module in modules for kind in kinds if hasattr(module, kind)]
    for registry in sorted(registries, key=lambda registry: name not in registry.module_dict):
        if prefix == "densevit":
            registry.own(name)
        elif name not in registry.module_dict:
            registry.import_from_location()
        if name in registry.module_dict:
            return registry.module_dict[name]
    return None
