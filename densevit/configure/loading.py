"""Finds and reads configs: a path, a shipped name, or `mmdet::...` / `mmseg::...`."""

import os
from collections.abc import Mapping
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine import Config, ConfigDict
from mmengine.utils import import_modules_from_strings

from densevit.configure.inheritance import read_values
from densevit.configure.keys import TOP_LEVEL, check_keys
from densevit.configure.merging import dotted, nested
from densevit.configure.variables import KNOWN, inherit
from densevit.errors import UserError, unknown_name

_CONFIGS = (".py", ".json", ".yaml", ".yml")
_WEIGHTS = (".pth", ".pt", ".ckpt", ".safetensors", ".bin", ".onnx")


def shipped_configs() -> dict[str, Path]:
    """The file of every shipped config, by name."""
    package = Path(__file__).parents[1]
    in_wheel = package / "configs"
    root = in_wheel if in_wheel.is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(root.rglob("*.py")) if "_base_" not in path.parts}


def is_model_file(name: str | os.PathLike[str]) -> bool:
    """Whether a command's first argument names weights. If it names no config either, that is an error."""
    path = Path(name).expanduser()
    is_remote = os.fspath(name).startswith("hf:") or "://" in os.fspath(name)
    is_transformers = (path / "config.json").is_file()
    is_weights = path.suffix in _WEIGHTS or (path.is_file() and path.suffix not in _CONFIGS)
    if is_remote or is_transformers or is_weights:
        return True
    find_config(name)
    return False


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
        if Path(name).suffix not in _CONFIGS:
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


def load_config(name: str | os.PathLike[str] | Config, options: Mapping[str, Any] | None = None) -> Config:
    """A config, with `options` such as {"model.backbone.with_cp": True} merged in.

    A `Config` is copied. If it came from here, what was assigned to it since then counts as options do.
    """
    path = name.filename if isinstance(name, Config) else find_config(name)
    try:
        if isinstance(name, Config):
            accepted = vars(name).get("_as_loaded") or name.to_dict()
            values = inherit(accepted, {}, name.to_dict(), path)
        else:
            values, accepted = ConfigDict(read_values(Path(path))).to_dict(), {}
        if options:
            values = inherit(values, _nested_options(options, values), path=path)
        if values.get("custom_imports") not in (None, accepted.get("custom_imports")):
            check_keys({"custom_imports": values["custom_imports"]}, accepted)
            import_modules_from_strings(**values["custom_imports"])
        config = Config(values, " ", path)
    except UserError:
        raise
    except Exception as error:  # a config is Python, and can raise anything
        raise UserError(f"Could not read the config {path}: {type(error).__name__}: {error}") from error
    check_keys(values, accepted)
    vars(config)["_as_loaded"] = config.to_dict()
    return config


def _nested_options(options: Mapping[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    known = {*values, *TOP_LEVEL, *KNOWN, "data_preprocessor"}
    for option in options:
        if (first := option.partition(".")[0]) not in known:
            paths = (dotted(at) for at, _ in nested(values) if at[0] in TOP_LEVEL)
            if meant := sorted((path for path in paths if path.endswith(f".{option}")), key=len):
                raise UserError(
                    f"The option {option} needs its whole path, such as {' or '.join(meant[:3])}."
                )
            raise unknown_name("config key", first, sorted(known))
    own = Config()
    own.merge_from_dict(deepcopy(dict(options)))
    return own.to_dict()
