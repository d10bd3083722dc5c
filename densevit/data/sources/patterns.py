"""Paths with fields, such as `{split}/masks/{id}_mask.png`."""

import os
import re
from collections import deque
from collections.abc import Collection
from itertools import takewhile

from densevit.data.cache import once
from densevit.data.images import is_clutter
from densevit.data.text import composed
from densevit.errors import UserError

_TOKENS = re.compile(r"(\{\{|\}\}|\{\*\}|\{[A-Za-z]\w*\}|\*\*/|\.\*$|\*)")
_ESCAPED = {"{{": "{", "}}": "}", "{*}": "*"}
_MOST_FIELDS = 12


def literal(text: str) -> str:
    """The pattern that matches this text alone."""
    return text.replace("{", "{{").replace("}", "}}").replace("*", "{*}")


def suffix_of(name: str) -> str:
    dot = name.rfind(".")
    return name[dot:].lower() if dot > name.rfind("/") else ""


def files_in(root: str, folder: str = "") -> list[str]:
    """Every file in and below `folder`, sorted, by its path from `root`.

    A folder that links lead to again is listed once, under its own name where it has one there.
    """
    return once(("files", root, folder), lambda: _walk(root, folder))


def _walk(root: str, start: str) -> list[str]:
    found, seen = [], set()
    top = os.path.join(os.path.realpath(os.path.join(root, start)), "")
    waiting = deque([start])
    while waiting:
        folder = waiting.popleft()
        real = os.path.join(os.path.realpath(os.path.join(root, folder)), "")
        if real in seen or (real != top and top.startswith(real)) or not os.access(real, os.R_OK):
            continue
        seen.add(real)
        for entry in sorted(os.scandir(real), key=lambda entry: entry.name):
            if is_clutter(entry.name):
                continue
            if not entry.is_dir():
                found.append(folder + entry.name)
            else:
                (waiting.append if entry.is_symlink() else waiting.appendleft)(f"{folder}{entry.name}/")
    return sorted(found)


class Pattern:
    """`{id}` and `**/` may span folders; other fields and `*` do not. A last `.*` is any fitting suffix."""

    def __init__(self, text: str) -> None:
        self.text = text
        tokens = [token for token in _TOKENS.split(text.replace("\\", "/").removeprefix("./")) if token]
        fixed = [*takewhile(lambda token: token in _ESCAPED or not _TOKENS.fullmatch(token), tokens)]
        start = "".join(_ESCAPED.get(token, token) for token in fixed)
        self.file = start if fixed == tokens else None
        self.folder = start[: start.rfind("/") + 1]
        self.fields: list[str] = []
        if len(tokens) > 2 * _MOST_FIELDS + 1:
            raise UserError(f"The pattern {text!r} has over {_MOST_FIELDS} fields. Write a simpler one.")
        expression = "".join(map(self._expression, tokens))
        if suffix := re.search(r"\\\.\w+$", expression):
            expression = f"{expression[: suffix.start()]}(?i:{suffix[0]})"
        self.expression = re.compile(expression, re.DOTALL)

    def _expression(self, token: str) -> str:
        if token in _ESCAPED or not _TOKENS.fullmatch(token):
            return re.escape(composed(_ESCAPED.get(token, token)))
        if token in ("*", ".*"):
            return "[^/]*" if token == "*" else r"\.[^./]+"
        name = "_folders" if token == "**/" else token[1:-1]
        if name in self.fields:
            return f"(?P={name})"
        self.fields.append(name)
        return f"(?P<{name}>{dict(_folders='(?:[^/]+/)*', id='.+').get(name, '[^/]+')})"

    def find(self, root: str, suffixes: Collection[str] | None = None) -> dict[str, re.Match[str]]:
        """The files that match, with their fields."""
        if self.file is not None:
            names = [self.file] if os.path.isfile(os.path.join(root, self.file)) else []
        else:
            names = files_in(root, self.folder) if os.path.isdir(os.path.join(root, self.folder)) else []
        return {
            name: match
            for name in names
            if (suffixes is None or suffix_of(name) in suffixes)
            and (match := self.expression.fullmatch(composed(name)))
        }
