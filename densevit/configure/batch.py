"""Finds a recipe's total batch, and tells a batch size that the user set from the recipe's own."""

import ast
import re
from collections.abc import Iterable
from pathlib import Path

from mmengine import Config

from densevit.configure.loading import find_config


def settle_batch(config: Config, options: Iterable[str]) -> None:
    """Turns accumulation off if the user set the batch size and not also the total. `options` are keys."""
    path, keys = Path(config.filename), set(options)
    # The hosts' file names state the total, as in 8xb2. Their base_batch_size is often absent or inherited.
    named = re.search(r"_(\d+)xb(\d+)", path.name)
    if named and ".mim" in path.parts and "auto_scale_lr.base_batch_size" not in keys:
        config.merge_from_dict({"auto_scale_lr.base_batch_size": int(named[1]) * int(named[2])})
    if not keys & {"train_dataloader.batch_size", "auto_scale_lr.base_batch_size"}:
        keys = _keys_in_own_files(path)
    if "train_dataloader.batch_size" in keys and "auto_scale_lr.base_batch_size" not in keys:
        config.get("optim_wrapper", {}).setdefault("accumulative_counts", 1)


def _keys_in_own_files(path: Path) -> set[str]:
    """The batch's keys that a config and its bases set, short of the shipped ones and the hosts'."""
    if path.suffix != ".py" or ".mim" in path.parts or _is_shipped(path):
        return set()
    keys = set()
    for statement in ast.parse(path.read_bytes()).body:
        names = {_name(node) for node in ast.walk(statement)}
        if {"train_dataloader", "batch_size"} <= names:
            keys.add("train_dataloader.batch_size")
        if "base_batch_size" in names:
            keys.add("auto_scale_lr.base_batch_size")
    if keys:
        return keys
    bases = [base for base in Config._get_base_files(str(path)) if "::" not in base]
    return {key for base in bases for key in _keys_in_own_files(path.parent / base)}


def _is_shipped(path: Path) -> bool:
    """Goes by the bases alone, which hold the recipes' batches: users put their own configs beside ours."""
    return path.resolve().is_relative_to(find_config("mpvit_upernet_ade20k").resolve().with_name("_base_"))


def _name(node: ast.AST) -> object:
    """The name in `x`, `a.x`, `dict(x=...)` or `"x"`."""
    field = {ast.Name: "id", ast.Attribute: "attr", ast.keyword: "arg", ast.Constant: "value"}.get(type(node))
    return getattr(node, field) if field else None
