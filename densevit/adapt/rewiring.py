"""Fits the necks and heads of a config to the channels of another backbone."""

from collections.abc import Sequence
from typing import Any

from densevit.adapt.probing import Level, build_on_meta, output_levels
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import as_list


class Incompatible(Exception):
    """The reason why a config cannot take a backbone."""


def rewire(
    model: dict[str, Any], necks: list[dict[str, Any]], old: Sequence[Level], new: Sequence[Level], scope: str
) -> list[str]:
    """Edits whatever reads the backbone's maps, and returns the changes."""
    changes = []
    for neck in necks:
        neck_changes, old, new = _rewire_neck(neck, old, new, scope)
        changes += neck_changes
        if old == new:
            return changes
    for name, head in _heads(model):
        for part in dicts_in(head):
            if part.get("c1_in_channels"):  # DeepLabV3+ also reads the finest map
                changes += _set(name, part, "c1_in_channels", new[0].channels)
            if part is head or "in_index" in part:
                changes += _set_inputs(name, part, old, new, required=False)
            elif name == "roi_head":  # with no neck, its extractors and their heads have the maps' width
                for key in ("in_channels", "out_channels"):
                    if part.get(key) == old[0].channels:
                        changes += _set(name, part, key, new[0].channels)
        if head.get("num_convs") == 0 and isinstance(head.get("in_channels"), int):  # a bare classifier
            changes += _set(name, head, "channels", head["in_channels"])
    return changes


def maps_read(model: dict[str, Any], necks: list[dict[str, Any]], count: int) -> set[int]:
    """Which of the backbone's `count` maps the first neck reads, or else the heads."""
    if necks:
        return set(range(necks[0].get("start_level", 0), count))
    read: set[int] = set()
    for _, head in _heads(model):
        given = [part["in_index"] for part in dicts_in(head) if "in_index" in part] or [range(count)]
        read.update(i % count for each in given for i in ([each] if isinstance(each, int) else each))
        read.update(0 for part in dicts_in(head) if part.get("c1_in_channels"))
    return read or set(range(count))


def _heads(model: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    return [(name, head) for name in model if name.endswith("_head") for head in as_list(model[name])]


def _rewire_neck(
    neck: dict[str, Any], old: Sequence[Level], new: Sequence[Level], scope: str
) -> tuple[list[str], list[Level], list[Level]]:
    """The changes, and the neck's outputs before and after them: some necks pass their inputs on."""
    try:
        before = output_levels(build_on_meta(neck, scope), old)
    except Exception:  # it needs compiled operations or several processes; such necks fix their outputs
        before = []
    changes = _set_inputs("neck", neck, old, new, required=True)
    if neck["type"] == "SSDNeck":  # which lists its inputs again among its outputs
        widths = [*neck["in_channels"], *neck["out_channels"][len(old) :]]
        changes += _set("neck", neck, "out_channels", widths)
    try:
        return changes, before, output_levels(build_on_meta(neck, scope), new) if before else []
    except Exception as error:  # the hosts' constructors can raise anything
        channels = [level.channels for level in new]
        raise Incompatible(
            f"its neck {neck['type']} does not take {channels} channels ({error!r})"
        ) from error


def _set_inputs(
    name: str, part: dict[str, Any], old: Sequence[Level], new: Sequence[Level], required: bool
) -> list[str]:
    given = part.get("in_channels")
    if given is None and not required:
        return []
    if isinstance(given, int):
        index = part.get("in_index", -1)
        if isinstance(index, int) and -len(old) <= index < len(old) and given == old[index].channels:
            return _set(name, part, "in_channels", new[index].channels)
    elif given is not None:
        indices = part.get("in_index", range(len(old)))
        channels = [level.channels for level in old]
        if "in_index" not in part and channels != list(given) == channels[::-1]:  # YOLOv3 starts at the top
            indices = indices[::-1]
        if len(indices) == len(given):
            return _set(name, part, "in_channels", [new[index].channels for index in indices])
    raise Incompatible(
        f"its {name} ({part.get('type')}) has in_channels={given}, which does not follow from the "
        f"{[level.channels for level in old]} channels that it is given"
    )


def _set(name: str, part: dict[str, Any], key: str, value: int | list[int]) -> list[str]:
    before = list(part[key]) if isinstance(part[key], tuple) else part[key]
    part[key] = tuple(value) if isinstance(part[key], tuple) and isinstance(value, list) else value
    return [] if before == value else [f"{name}.{key}: {before} -> {value}."]
