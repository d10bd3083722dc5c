"""What our checkpoints hold, and how they are written.

The layout is mmengine's, so the hosts' tools load the weights. Every value is a tensor or plain Python
data, so `torch.load(path, weights_only=True)` opens the file.

    state_dict    the model's tensors
    optimizer     the optimiser's state by parameter name; absent from best.pth
    loss_scaler   the state of fp16's loss scale; absent from best.pth
    projectors    only while a teacher is used, which meta's distilled_from records; absent from best.pth
    meta          format_version, densevit_version, cfg (the config's text), dataset_meta (with `classes`),
                  normalisation, seed, iter (optimiser steps done), epoch, how the batch was made up, and
                  fingerprints of the data; in best.pth also the validation `scores`, which include a
                  detector's score threshold
"""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch

from densevit import __version__
from densevit.checkpoints.reading import Source
from densevit.checkpoints.statements import meta_of
from densevit.errors import UserError
from densevit.files import replacing

FORMAT_VERSION = 1


def write_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    meta = dict(checkpoint["meta"], format_version=FORMAT_VERSION, densevit_version=__version__)
    content = plain({**checkpoint, "meta": meta})
    with replacing(path) as file:
        torch.save(content, file)


def plain(value: Any) -> Any:
    """`value` made of CPU tensors and built-in types alone. Anything else becomes its text."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().contiguous()
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain(item) for item in value]
        return tuple(items) if isinstance(value, tuple) else items
    return value if value is None or type(value) in (bool, int, float, str) else str(value)


def check_meta(checkpoint: Mapping[str, Any], source: Source) -> None:
    """Refuses a file whose account of its classes cannot be read."""
    meta = meta_of(checkpoint)
    described = meta.get("dataset_meta") or {}
    if not isinstance(described, Mapping) or not all(
        isinstance(part.get(key), list | tuple | str | None)
        for part in (meta, described)
        for key in ("classes", "CLASSES", "category_ids")
    ):
        raise UserError(
            f"The classes in the meta of {source} are malformed. Mend them, or save its state_dict alone "
            "and name the config."
        )


def check_resumable(checkpoint: Mapping[str, Any], source: Source) -> None:
    match checkpoint:
        case {"meta": {"format_version": int(version)}} if version > FORMAT_VERSION:
            raise UserError(f"{source} has format {version}, from a newer densevit. Upgrade to resume it.")
        case {
            "meta": {"seed": int(), "iter": int(), "steps_per_epoch": int(), "batch": {"passes": int()}},
            "optimizer": {"type": str(), "state": {}},
            "state_dict": {},
            "loss_scaler": {},
        }:
            return check_meta(checkpoint, source)
    raise UserError(
        f"{source} does not hold the state of a densevit run, so it cannot be resumed. "
        "Start a new run from its weights with --pretrained."
    )


def class_names(meta: Mapping[str, Any]) -> Sequence[str] | None:
    """The classes that the weights were trained on, if a checkpoint's `meta` says."""
    described = meta.get("dataset_meta") or {}
    return described.get("classes") or described.get("CLASSES") or meta.get("CLASSES")


def score_threshold(meta: Mapping[str, Any]) -> float | None:
    """The one that validation chose for a detector, if a checkpoint's `meta` says."""
    scores = meta.get("scores")
    for name, value in scores.items() if isinstance(scores, Mapping) else ():
        if str(name).endswith("/score_threshold") and isinstance(value, float) and 0 <= value <= 1:
            return value
    return None


def check_classes(meta: Mapping[str, Any], source: Source, classes: Sequence[str] | None) -> None:
    """Refuses weights whose labels mean other classes than the data's."""
    trained = class_names(meta)
    if trained and classes and (difference := first_difference(trained, classes)):
        label, names = difference
        raise UserError(
            f"{source} was trained on other classes than the data has, or in another order: label "
            f"{label} is {names[0]!r} in the weights and {names[1]!r} in the data. Use the config that "
            "the weights were trained with, or list the same classes in the data set's `metainfo`."
        )


def first_difference(one: Sequence[str], other: Sequence[str]) -> tuple[int, tuple[Any, Any]] | None:
    """A label that two lists of classes name differently, and its names. Case and punctuation may differ."""
    for label, names in enumerate(zip_longest(one, other)):
        if len({re.sub(r"[\s_-]+", "", str(name)).casefold() for name in names}) > 1:
            return label, names
    return None
