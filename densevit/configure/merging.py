"""Nested values: how a child's merge into a base's, and which child leads from one to another."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from functools import reduce
from operator import getitem
from typing import Any

from densevit.errors import UserError

Location = tuple[Any, ...]

ABSENT = object()


def merged(base: Any, own: Any, at: Location = ()) -> Any:
    """mmengine's rule: dicts merge unless marked `_delete_`. A key such as "0" stands for a list's item."""
    if not isinstance(own, dict) or base is ABSENT:
        return deepcopy(own)
    changes = {key: value for key, value in own.items() if key != "_delete_"}
    if own.get("_delete_"):
        return deepcopy(changes)
    if isinstance(base, dict):
        new = {key: merged(base.get(key, ABSENT), value, (*at, key)) for key, value in changes.items()}
        return deepcopy(dict(base)) | new
    if isinstance(base, list | tuple) and changes and set(changes) <= set(map(str, range(len(base)))):
        return type(base)(
            merged(item, own[str(n)], (*at, n)) if str(n) in own else deepcopy(item)
            for n, item in enumerate(base)
        )
    kind = f"a list of {len(base)}, counted from 0," if isinstance(base, list | tuple) else f"{base!r},"
    raise UserError(
        f"{dotted(at)} is {kind} and has no {', '.join(map(str, changes)) or 'keys'}. "
        "To put a dict in its place, add _delete_=True to the dict."
    )


def difference(old: Any, new: Any) -> Any:
    """What merges into `old` to give `new`."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        if all(isinstance(item, dict) for item in new):
            return {str(n): difference(old[n], item) for n, item in enumerate(new) if item != old[n]}
    elif isinstance(new, dict) and old is not ABSENT:
        if not isinstance(old, dict) or not old.keys() <= new.keys():
            return dict(new, _delete_=True)
        pairs = ((key, old.get(key, ABSENT), value) for key, value in new.items())
        return {key: difference(before, after) for key, before, after in pairs if before != after}
    return new


def chained(first: Any, second: Any) -> Any:
    """One child that says what two say in turn."""
    if not isinstance(first, dict) or not isinstance(second, dict) or second.get("_delete_"):
        return second
    return dict(first) | {key: chained(first.get(key), value) for key, value in second.items()}


def nested(values: Mapping[str, Any], without: str | None = None) -> Iterator[tuple[Location, Any]]:
    """Every value below the top level, outside the key `without`."""

    def walk(value: Any, at: Location) -> Iterator[tuple[Location, Any]]:
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield (*at, key), item
                yield from walk(item, (*at, key))

    for name, value in values.items():
        if name != without:
            yield from walk(value, (name,))


def find(values: Any, location: Location) -> Any:
    try:
        return reduce(getitem, location, values)
    except (LookupError, TypeError):
        return ABSENT


def dotted(location: Location) -> str:
    return ".".join(map(str, location))


def bare(value: Any) -> Any:
    """A value for comparing: without mmengine's marks, and with lists for tuples."""
    if isinstance(value, dict):
        return {key: bare(item) for key, item in value.items() if key not in ("_scope_", "_delete_")}
    return [bare(item) for item in value] if isinstance(value, list | tuple | range) else value
