"""Finds and reads configs: a path, a shipped name, or `mmdet::...` / `mmseg::...`."""

import os
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from mmengine import Config

from densevit.errors import UserError, unknown_name

Task = Literal["segmentation", "detection", "classification"]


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
        config.merge_from_dict(dict(options or {}))
    except Exception as error:  # a config is Python, and can raise anything
        if "U+FEFF" in str(error):
            raise UserError(
                f"{path}, or a base of it, starts with a byte order mark, which mmengine cannot read. "
                "Save it as UTF-8 without BOM."
            ) from error
        raise UserError(f"Could not read the config {path}: {type(error).__name__}: {error}") from error
    return config


def task_of(config: Config) -> Task:
    tasks: dict[str, Task] = {"mmseg": "segmentation", "mmdet": "detection"}
    return tasks.get(config.get("default_scope"), "classification")
