"""Finds and reads configs: a path, a shipped name, or `mmdet::...` / `mmseg::...`."""

import os
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.overrides import SPLITS
from densevit.errors import UserError, unknown_name

# What the Runners read from the top of a config, whether or not its file sets it.
_OPTIONAL_KEYS = (
    *(f"{split}_{part}" for split in SPLITS for part in ("cfg", "dataloader", "evaluator")),
    *("model", "data_preprocessor", "data_root", "load_from", "resume", "tta_model", "tta_pipeline"),
    *("optim_wrapper", "param_scheduler", "auto_scale_lr", "randomness"),
    *("custom_hooks", "custom_imports", "default_hooks", "default_scope", "env_cfg", "launcher"),
    *("experiment_name", "log_level", "log_processor", "visualizer", "work_dir"),
    *("find_unused_parameters", "model_wrapper_cfg", "sync_bn"),
    *("activation_checkpointing", "compile", "efficient_conv_bn_eval", "runner_type"),
)


def shipped_configs() -> dict[str, Path]:
    """The file of every shipped config, by name."""
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    root = in_wheel if in_wheel.is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(root.rglob("*.py")) if "_base_" not in path.parts}


def find_config(name: str | os.PathLike[str]) -> Path:
    name = os.fspath(name)
    host, separator, relative = name.partition("::")
    if separator:
        spec = find_spec(host) if host in ("mmdet", "mmseg") else None
        if spec is None or spec.origin is None:
            raise UserError(f"{name}: configs can come from an installed mmdet:: or mmseg::, not {host}::.")
        root = Path(spec.origin).parent / ".mim" / "configs"
        if not (root / relative).is_file():
            known = (path.relative_to(root).as_posix() for path in root.glob("*/*.py"))
            raise unknown_name(f"{host} config", relative, known)
        return root / relative
    if Path(name).is_file():
        if Path(name).suffix not in (".py", ".json", ".yaml", ".yml"):
            raise UserError(
                f"{name} is not a config file. The config comes first, before weights and images."
            )
        return Path(name)
    shipped = shipped_configs()
    short = name.removeprefix("configs/").removesuffix(".py")
    if short not in shipped:
        mistake = unknown_name("config file or name", name, shipped)
        raise UserError(f"{mistake} The shipped configs are in {shipped['demo'].parent}.")
    return shipped[short]


def load_config(name: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Config:
    """A config, with `options` such as {"model.backbone.with_cp": True} merged in."""
    path = find_config(name)
    try:
        config = Config.fromfile(path)
        strays = [key for key in options or {} if key.partition(".")[0] not in {*config, *_OPTIONAL_KEYS}]
        config.merge_from_dict(dict(options or {}))
    except Exception as error:  # a config is Python, and can raise anything
        if "U+FEFF" in str(error):
            raise UserError(
                f"{path}, or a base of it, starts with a byte order mark, which mmengine cannot read. "
                "Save it as UTF-8 without BOM."
            ) from error
        raise UserError(f"Could not read the config {path}: {type(error).__name__}: {error}") from error
    if strays:
        raise _stray_option(strays[0], config)
    return config


def _stray_option(option: str, config: Config) -> UserError:
    """mmengine would store such a key, and nothing would read it."""
    meant = sorted((key for key in _dotted_keys(config) if key.endswith(f".{option}")), key=len)
    if meant:
        return UserError(f"The option {option} needs its whole path, such as {' or '.join(meant[:3])}.")
    first = option.partition(".")[0]
    return unknown_name("config key", first, sorted({*config, *_OPTIONAL_KEYS} - {first}))


def _dotted_keys(part: Any) -> Iterator[str]:
    for key, value in part.items():
        yield str(key)
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _dotted_keys(value))
