"""Writes a config as readable Python that loads back to the same values."""

import keyword
import math
import os
import re
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.keys import TOP_LEVEL
from densevit.configure.variables import is_named
from densevit.console import printable
from densevit.errors import UserError
from densevit.files import writing_to

_WIDTH = 110
_ALIASES = {"test_dataloader": "val_dataloader", "test_evaluator": "val_evaluator"}
# Variables come first and are referred to by name, so that an edit there reaches every use.
_OTHER_VARIABLES = "*"
_ORDER = (
    *(
        "custom_imports",
        "default_scope",
        "load_from",
        "load_from_optional",
        "data_root",
        "metainfo",
        _OTHER_VARIABLES,
    ),
    *("train_pipeline", "test_pipeline"),
    *("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator"),
    *("model", "train_cfg", "val_cfg", "test_cfg", "optim_wrapper", "param_scheduler", "auto_scale_lr"),
)


def config_text(config: Config, comments: Sequence[str] = ()) -> str:
    """Unlike mmengine's `pretty_text`, this keeps the order of keys, and any string stays the same text."""
    values = config.to_dict()
    lines = [
        f"# {line}"
        for comment in comments
        for line in textwrap.wrap(_inert(printable(comment)), _WIDTH - 2, subsequent_indent="  ")
    ]
    written: dict[str, Any] = {}
    for key in sorted(values, key=_position):
        value = values[key]
        if key in _ALIASES and value and written.get(_ALIASES[key]) == value:
            lines.append(f"{key} = {_ALIASES[key]}")
        else:
            text = _format(value, 0, len(key) + 3, written)
            lines += (
                ["", f"{key} = {text}"] if lines and ("\n" in text or not written) else [f"{key} = {text}"]
            )
        written[key] = value
    return "\n".join(lines) + "\n"


def _position(key: str) -> int:
    if key in _ORDER:
        return _ORDER.index(key)
    return len(_ORDER) if key in TOP_LEVEL else _ORDER.index(_OTHER_VARIABLES)


def check_new(path: Path) -> None:
    if path.suffix != ".py":
        raise UserError(f"{path}: the name of a config ends in .py.")
    if os.path.lexists(path):
        raise UserError(f"{path} already exists. Choose another name, or remove it first.")


def write_config(config: Config, path: str | os.PathLike[str], comments: Sequence[str] = ()) -> None:
    """Writes a new file, and never over an existing one."""
    path, text = Path(path), config_text(config, comments)
    check_new(path)
    with writing_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)


def _inert(text: str) -> str:
    """mmengine substitutes {{...}} anywhere in a file, even in strings and comments."""
    return re.sub(r"(?<=\{)\{", r"\\x7b", text)


def _format(value: Any, depth: int, taken: int, written: Mapping[str, Any]) -> str:
    """`value` at an indentation of `depth`, on a line of which `taken` columns are used."""
    if isinstance(value, str | os.PathLike):
        return _inert(repr(os.fspath(value)))
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, int | float):
        return str(value)
    inner = depth + 4
    if isinstance(value, dict):
        plain = all(
            isinstance(key, str) and key.isidentifier() and not keyword.iskeyword(key) for key in value
        )
        opening, closing = ("dict(", ")") if plain else ("{", "}")
        items = []
        for key, item in value.items():
            head = f"{key}=" if plain else f"{_format(key, inner, 0, {})}: "
            variables = (name for name in written if name not in TOP_LEVEL and is_named(name, key))
            names = [name for name in variables if item and written[name] == item and item is not True]
            items.append(head + (names[0] if names else _format(item, inner, inner + len(head) + 1, written)))
    elif isinstance(value, list | tuple | range):
        opening, closing = "()" if isinstance(value, tuple) else "[]"
        items = [_format(item, inner, inner + 1, written) for item in value]
    else:
        raise UserError(
            f"The config holds {value!r}, which cannot be written as plain data. Name it by a string."
        )
    line = (
        opening + ", ".join(items) + ("," if isinstance(value, tuple) and len(value) == 1 else "") + closing
    )
    if not items or ("\n" not in line and taken + len(line) <= _WIDTH):
        return line
    packed = not isinstance(value, dict) and not any(isinstance(item, dict | list) for item in value)
    rows = [""]
    for item in items:
        if rows[-1] and (not packed or inner + len(rows[-1]) + len(item) + 2 > _WIDTH):
            rows.append("")
        rows[-1] += f"{item}, "
    return "".join(
        [opening, *(f"\n{' ' * inner}{row.rstrip()}" for row in rows), f"\n{' ' * depth}{closing}"]
    )
