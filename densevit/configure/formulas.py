"""The values that a config's files compute from its variables, such as `max_epochs // 2`."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from mmengine import Config

from densevit.configure.merging import ABSENT, Location


class Formula(NamedTuple):
    at: Location
    expression: ast.expr

    @property
    def names(self) -> set[str]:
        return {node.id for node in ast.walk(self.expression) if isinstance(node, ast.Name)}

    def value(self, variables: Mapping[str, Any]) -> Any:
        with suppress(Exception):  # it may need more of its file than the variables
            return eval(compile(ast.Expression(self.expression), "config", "eval"), dict(variables))
        return ABSENT


def formulas_in(path: str | Path | None) -> Iterator[Formula]:
    """Those of a file's bases, and then its own. A later file may have replaced the values of any."""
    if path and Path(path).suffix == ".py":
        with suppress(OSError, SyntaxError, ValueError):  # the file is gone, or has mmengine's placeholders
            for base in Config._get_base_files(str(path)):
                yield from formulas_in(Config._get_cfg_path(base, str(path))[0])
            for statement in ast.parse(Path(path).read_bytes()).body:
                match statement:
                    case ast.Assign(targets=[ast.Name(id=name)], value=value):
                        yield from _leaves(value, (name,))


def _leaves(node: ast.expr, at: Location) -> Iterator[Formula]:
    parts: list[tuple[Any, ast.expr]] = []
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=pairs):
            parts = [(pair.arg, pair.value) for pair in pairs]
        case ast.Dict(keys=keys, values=items):
            parts = [(getattr(key, "value", None), item) for key, item in zip(keys, items, strict=True)]
        case ast.List(elts=items) | ast.Tuple(elts=items):
            parts = [*enumerate(items)]
        case ast.Constant() | ast.Name():  # a plain copy is known by its value
            pass
        case _:
            yield Formula(at, node)
    for key, part in parts:
        yield from _leaves(part, (*at, key))
