"""Makes a change of a top-level variable, such as `crop_size`, reach the values that a base copied from it.

A copy is known by its value alone, so this also serves a config that has no file behind it. A value that was
computed from a variable is known by its formula in a file.
"""

from copy import deepcopy
from typing import Any

from densevit.configure.formulas import formulas_in
from densevit.configure.keys import TOP_LEVEL, nearest
from densevit.configure.merging import (
    ABSENT,
    Location,
    bare,
    chained,
    difference,
    dotted,
    find,
    merged,
    nested,
)
from densevit.configure.overrides import SPLITS, move_data, split_datasets
from densevit.configure.parts import class_counts, image_loaders, replace_steps
from densevit.errors import UserError, unknown_name

Values = dict[str, Any]

_TWINS = {"val_dataloader": "test_dataloader", "val_evaluator": "test_evaluator"}
# These take effect even in a config that has no such variable.
KNOWN = ("data_root", "metainfo", "num_classes", "image_kind")
# Using one of these in one place does not leave the other places to the old value.
_EVERYWHERE = ("data_root", "metainfo", "crop_size", "image_kind")
# Whoever sets one of these means it to take effect. Any other name may be a helper, or for a custom hook.
_SETTINGS = (
    *("crop_size", "train_pipeline", "val_pipeline", "test_pipeline", "classes", "backend_args", "norm_cfg"),
    *("batch_size", "num_workers", "optimizer", "lr", "max_iters", "max_epochs", "val_interval"),
)


def inherit(base: Values, own: Values, edited: Values | None = None, path: Any = None) -> Values:
    """`own` merged into `base`, whose copies of a changed variable follow it. What `own` sets, stays.

    `edited` is a copy of `base` that code has made assignments to. They count as part of `own`.
    `path` is the config's file, if it has one.
    """
    if edited is not None:
        base = {name: value for name, value in base.items() if name in edited}
        own = chained(difference(base, edited), own)
    if not base:
        return merged(base, own)
    stated, (own, computing) = own, _recomputed(base, own, path)
    plain = merged(base, own)
    values = deepcopy(base)
    # A restated root counts too: the base's data sets may no longer have the value of its variable.
    changed = [
        name for name in own if name == "data_root" or bare(plain[name]) != bare(base.get(name, ABSENT))
    ]
    for name in sorted(changed, key=lambda name: len(repr(base.get(name)))):  # a part before its whole
        if _is_followed(name, plain, base):
            is_copied = _spread(name, merged(values.get(name, ABSENT), own[name]), base, values)
            if not is_copied and name in stated.keys() - computing and not _is_used(name, plain, base):
                _refuse_idle(name, own, base)
    resolved = merged(values, own)
    for val, test in _TWINS.items():
        if own.get(val) and test not in stated and val in base and bare(base[val]) == bare(base.get(test)):
            resolved[test] = deepcopy(resolved[val])
    return resolved


def _is_followed(name: str, plain: Values, base: Values) -> bool:
    return name in _EVERYWHERE or not (name in TOP_LEVEL or _is_used(name, plain, base))


def _recomputed(base: Values, own: Values, path: Any) -> tuple[Values, set[str]]:
    """`own` with the values that `base` computed from what it changes, and the variables that those read."""
    variables = [
        name for name in own.keys() & base.keys() - {*TOP_LEVEL, "data_root"} if own[name] != base[name]
    ]
    plain, read = merged(base, own) if variables else {}, set[str]()
    changed = {name for name in variables if _is_followed(name, plain, base)}
    for formula in formulas_in(path) if changed else ():
        old = find(base, formula.at)
        if formula.names & changed and old is not ABSENT and bare(formula.value(base)) == bare(old):
            if (new := formula.value(plain)) is ABSENT or new == old:
                continue
            for key in reversed(formula.at):
                new = {str(key): new}
            plain = merged(base, own := chained(new, own))
            read |= formula.names
            changed |= {formula.at[0]} - {*TOP_LEVEL}
    return own, read


def _spread(name: str, new: Any, base: Values, values: Values) -> bool:
    """Puts `new` in `values` wherever `base` had the variable's value, and says if there was such a place."""
    if isinstance(base.get(name), tuple) and isinstance(new, list):  # as an option gives it
        new = tuple(new)
    if name == "crop_size" and isinstance(new, int):
        new = (new, new)
    if name == "data_root" and new is not None:
        move_data(values, new, base.get(name))
        return True
    copies = _copies(name, base)
    if name == "metainfo":
        places = [(dataset, name) for dataset in split_datasets(values, *SPLITS)]
    elif name == "image_kind":
        replace_steps(values, LoadImageFromFile="densevit.LoadImage")
        places = [(step, "kind") for step in image_loaders(values)]
    elif name == "num_classes" and not copies:
        places = [(part, key) for part, key, _ in class_counts(values)]
    elif any(at[0] in TOP_LEVEL for at in copies):
        places = [(find(values, at[:-1]), at[-1]) for at in copies]
    else:
        return False
    for holder, key in places:
        if isinstance(holder, dict | list):
            holder[key] = deepcopy(new)
    return bool(places)


def _copies(name: str, base: Values) -> list[Location]:
    if name not in base:
        return []
    old = bare(base[name])
    rivals = [
        other for other in base if other != name and other not in TOP_LEVEL and bare(base[other]) == old
    ]
    equal = [
        at
        for at, value in nested(base, name)
        if bare(value) == old and _in_scope(name, at)
        if is_named(name, at[-1]) or not any(is_named(other, at[-1]) for other in rivals)
    ]
    if _is_distinctive(old):
        return equal
    named = [at for at in equal if is_named(name, at[-1])]
    if named and old not in (None, 0, 1) and (doubtful := [at for at in equal if at not in named]):
        raise UserError(
            f"Cannot tell whether {dotted(doubtful[0])}, which is also {old}, should follow {name}. "
            f"Set {dotted(named[0])} and whatever else should change."
        )
    return named


def _refuse_idle(name: str, own: Values, base: Values) -> None:
    if any(at[-1] == name for at, _ in nested(own, name)):  # it went into another value
        return
    if any(at[-1] == name and value == own[name] for at, value in nested(base, name)):  # it holds already
        return
    if name not in base and nearest(name, [*TOP_LEVEL, *KNOWN, *_SETTINGS[:4]], 0.88) not in (None, name):
        raise unknown_name("config key", name, [*TOP_LEVEL, *KNOWN, *_SETTINGS[:4]])
    if name in _SETTINGS or (name == "data_preprocessor" and name in base.get("model", ())):
        paths = [at for at, _ in nested(base, name) if at[0] in TOP_LEVEL and _in_scope(name, at)]
        meant = [at for at in paths if at[-1] == name] or [at for at in paths if is_named(name, at[-1])]
        example = f", such as {dotted(min(meant, key=len))}" if meant else ""
        raise UserError(f"Nothing in the config reads {name}. Set it where it is needed{example}.")


def is_named(variable: str, key: Any) -> bool:
    """Whether a key is named after a variable, as `pipeline` after `train_pipeline`."""
    return f"_{variable}".endswith(f"_{key}") or f"_{key}".endswith(f"_{variable}")


def _in_scope(name: str, location: Location) -> bool:
    """A training pipeline is no copy of the test pipeline, even where they are equal."""
    if not name.endswith("_pipeline"):
        return True
    return name.startswith("train_") == location[0].startswith("train_") or not name.startswith(SPLITS)


def _is_used(name: str, plain: Values, base: Values) -> bool:
    """Whether the change has put the variable's value in some other place too."""
    new = bare(plain[name])
    places = (at for at, value in nested(plain, name) if bare(value) == new != bare(find(base, at)))
    return any(_is_distinctive(new) or is_named(name, at[-1]) for at in places)


def _is_distinctive(value: Any) -> bool:
    """Numbers, None and empty values are also equal by chance."""
    return isinstance(value, str | list | dict) and bool(value)
