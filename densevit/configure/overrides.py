"""What the command line's flags change in a config. Every function edits in place."""

import os
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.errors import UserError

SPLITS = ("train", "val", "test")
_DATA_PATHS = ("ann_file", "seg_prefix", "img", "seg", "img_path", "seg_map_path")


def set_data_root(config: Config, folder: str | os.PathLike[str]) -> None:
    if not Path(folder).expanduser().is_dir():
        raise UserError(f"--data-root {folder} is not a folder.")
    move_data(config, folder, config.get("data_root"))


def move_data(config: Any, folder: str | os.PathLike[str], previous: str | None) -> None:
    """Points every data set, and every path below its root or below `previous`, at `folder`."""
    if not isinstance(folder, str | os.PathLike):
        raise UserError(f"data_root must be a folder's path in quotes, not {folder!r}.")
    root = Path(folder).expanduser()
    if (root / "ADEChallengeData2016").is_dir():
        root /= "ADEChallengeData2016"
    for split in SPLITS:
        datasets = split_datasets(config, split)
        olds = [Path(old) for old in (*(each.get("data_root") for each in datasets), previous) if old]
        for metric in dicts_in(config.get(f"{split}_evaluator")):
            _move_paths(metric, olds, root)
        for dataset in datasets:
            # Without a root, a data set has whole paths. Otherwise its relative paths are below the root.
            parts = [dataset, dataset.get("data_prefix") or {}]
            if dataset.get("data_root") or not sum(_move_paths(part, olds, root) for part in parts):
                dataset["data_root"] = str(root)
    if "data_root" in config:
        config["data_root"] = str(root)


def _move_paths(part: dict[str, Any], olds: list[Path], root: Path) -> int:
    """Returns how many of the part's paths it moved."""
    moved = {
        key: str(root / Path(path).relative_to(old))
        for key, path in part.items()
        if isinstance(path, str) and key in _DATA_PATHS and path
        for old in reversed(olds)
        if Path(path).is_relative_to(old)
    }
    part.update(moved)
    return len(moved)


def set_pretrained(config: Config, source: str) -> None:
    """Starts training from `source` alone: a backbone, a whole model, "imagenet", "distil" or "none"."""
    distils = source.lower() in ("distil", "distill")
    if distils or source == "imagenet" or config.get("distil"):
        config.distil = dict(config.get("distil") or {}, when="always" if distils else "never")
    if source == "imagenet":
        config.load_from = None
        if config.model.backbone.type.startswith("densevit."):  # a host's backbone names its own file
            config.model.backbone.init_cfg = dict(type="Pretrained", checkpoint=source)
        return
    for part in dicts_in(config.model):
        part.pop("pretrained", None)
        if is_pretrained(part.get("init_cfg")):
            del part["init_cfg"]
    config.load_from = None if distils or source.lower() == "none" else source


def add_tensorboard(config: Config) -> None:
    if find_spec("tensorboard") is None:
        raise UserError("--tensorboard needs TensorBoard: run `pip install tensorboard`.")
    config.visualizer = config.get("visualizer") or dict(type="Visualizer")
    backends = config.visualizer.get("vis_backends") or []
    if not any(backend["type"] == "TensorboardVisBackend" for backend in backends):
        config.visualizer.vis_backends = [*backends, dict(type="TensorboardVisBackend")]


def add_confusion_matrix(config: Config) -> None:
    able = ("densevit.IoUMetric", "densevit.CocoMetric", "densevit.Accuracy")
    metrics = [d for d in dicts_in(config.get("test_evaluator")) if d.get("type") in able]
    if not metrics:
        raise UserError(f"--confusion-matrix needs {' or '.join(able)} as the test_evaluator.")
    metrics[0]["confusion_matrix"] = str(Path(config.work_dir, "confusion.png"))


def is_pretrained(init_cfg: Any) -> bool:
    return isinstance(init_cfg, dict) and "checkpoint" in init_cfg  # mmdet's PVT configs give no type


def datasets_in(loader: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The innermost data sets of a loader's config, inside any that repeat or concatenate them."""
    if not loader:
        return []
    inner = [loader["dataset"]] if "dataset" in loader else loader.get("datasets")
    return [dataset for part in inner for dataset in datasets_in(part)] if inner else [loader]


def split_datasets(config: Any, *splits: str) -> list[dict[str, Any]]:
    """The innermost data sets of those of the splits that the config has."""
    return [dataset for split in splits for dataset in datasets_in(config.get(f"{split}_dataloader"))]


def dicts_in(value: Any) -> Iterator[dict[str, Any]]:
    """Every dict in nested dicts and lists, outermost first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from dicts_in(item)
