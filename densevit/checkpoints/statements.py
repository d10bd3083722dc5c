"""What a file of weights says about its model. All of it is read as data, and none of it is run."""

import ast
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from densevit.checkpoints.published import address_of
from densevit.checkpoints.reading import Source
from densevit.checkpoints.repositories import WEIGHTS_FILES, hub_file

# A config that names ImageNet-21k's classes and their colours holds a quarter of a million values.
MOST_CHARACTERS, MOST_VALUES = 4_000_000, 1_000_000


def meta_of(checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
    meta = checkpoint.get("meta")
    return meta if isinstance(meta, Mapping) else {}


def stored_config(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """The config that densevit's or mmengine's training kept as text, if that is plain data with a model."""
    text = meta_of(checkpoint).get("cfg")
    if isinstance(text, str) and len(text) <= MOST_CHARACTERS:
        with suppress(SyntaxError, ValueError, TypeError, KeyError, RecursionError, MemoryError):
            values = _assigned_values(text)
            parts = [values.get(key) for key in ("data_preprocessor", "val_dataloader", "test_dataloader")]
            if isinstance(values["model"], dict) and all(isinstance(part, dict | None) for part in parts):
                return values
    return None


def repository_file(source: Source, name: str) -> dict[str, Any]:
    """A JSON file of the Hugging Face repository, or of its copy, that the weights are in. Else empty."""
    source = address_of(source)
    with suppress(Exception):  # no such file, or no network; the hub's errors share no base class
        if source.startswith("hf:"):
            return dict(json.loads(hub_file(source, name).read_bytes()))
        path = Path(source).expanduser()
        folder = path.parent if path.name in WEIGHTS_FILES else path
        return dict(json.loads((folder / name).read_text(encoding="utf-8-sig")))
    return {}


def _assigned_values(text: str) -> dict[str, Any]:
    """Reads `name = value` lines made of literals, `dict(...)` and earlier names."""
    earlier: dict[str, ast.expr] = {}
    budget = iter(range(MOST_VALUES))  # names that each repeat the one before would grow without bound

    def read(node: ast.expr | None) -> Any:
        if next(budget, None) is None:
            raise ValueError("too many values")
        match node:
            case ast.Name(id="inf" | "nan" as name):  # as mmengine writes them
                return getattr(math, name)
            case ast.Name(id=name):
                return read(earlier[name])
            case ast.List(elts=items):
                return list(map(read, items))
            case ast.Tuple(elts=items):
                return tuple(map(read, items))
            case ast.Dict(keys=keys, values=items):
                return dict(zip(map(read, keys), map(read, items), strict=True))
            case ast.Call(func=ast.Name(id="dict"), args=[] | [_] as args, keywords=pairs):
                return dict(*map(read, args), **{str(pair.arg): read(pair.value) for pair in pairs})
            case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str(number))]):
                return float(number)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -read(operand)
            case ast.Constant(value=str() | int() | float() | None as value):
                return value
        raise ValueError("not plain data")

    for statement in ast.parse(text).body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                earlier[name] = value
            case _:
                raise ValueError("not an assignment")
    return {name: read(value) for name, value in earlier.items()}
