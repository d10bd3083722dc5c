"""Renaming by pattern, which is most of any converter."""

import re
from collections.abc import Callable, Sequence

from densevit.checkpoints.reading import State

Rule = tuple[str, str | Callable[[re.Match[str]], str] | None]


def rename(state: State, rules: Sequence[Rule]) -> State:
    """Applies each (pattern, replacement) to every key, in order. A replacement of None drops the key."""
    for pattern, replacement in rules:
        compiled = re.compile(pattern)
        if replacement is None:
            state = {key: value for key, value in state.items() if not compiled.search(key)}
        else:
            state = {compiled.sub(replacement, key): value for key, value in state.items()}
    return state
