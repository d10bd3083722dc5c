"""Renaming by pattern, which is most of any converter."""

import re
from collections.abc import Callable, Sequence

import torch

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


def join_qkv(state: State) -> State:
    """Joins the three projections of each attention branch that has them apart."""
    state = dict(state)
    for key in [key for key in state if ".branch.q." in key]:
        parts = [key.replace(".q.", f".{name}.") for name in "qkv"]
        if all(part in state for part in parts):
            state[key.replace(".q.", ".qkv.")] = torch.cat([state.pop(part) for part in parts])
    return state
