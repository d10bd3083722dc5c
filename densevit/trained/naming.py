"""Finds what a model's labels stand for."""

from collections.abc import Mapping
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS

from densevit.checkpoints.format import class_names
from densevit.configure.parts import class_heads, test_set_of
from densevit.console import warn
from densevit.data.palette import make_palette
from densevit.errors import UserError
from densevit.tasks.results import Naming


def find_naming(config: Config, model: object, meta: Mapping[str, Any]) -> Naming:
    """From a checkpoint's `meta`; else from the config's data set, if it has as many classes as the model."""
    counts = (head["num_classes"] for head in class_heads(config.model))
    count = getattr(model, "num_classes", 0) or next(counts, 0)  # mmdet's detectors have no such attribute
    if names := class_names(meta):
        known = meta.get("dataset_meta") or {}
    else:
        known = _metainfo(test_set_of(config))
        options = [known.get(key) or () for key in ("classes", "thing_classes")]
        names = next((option for option in options if count in (0, len(option))), ())
        if not names:
            message = f"Neither the weights nor the config name the {count} classes, so they go by number."
            warn(message)
    classes = (*map(str, [names] if isinstance(names, str) else names),)
    classes += tuple(map(str, range(len(classes), count)))
    palette = known.get("palette")
    if not isinstance(palette, list | tuple) or len(palette) < len(classes):
        palette = make_palette(len(classes))
    ids = tuple(known.get("category_ids") or ())
    colours = tuple(tuple(map(int, colour)) for colour in palette[: len(classes)])
    return Naming(classes, colours, ids if len(ids) == len(classes) else None)


def _metainfo(dataset: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return DATASETS.build(dict(dataset, pipeline=[], lazy_init=True)).metainfo
    except (UserError, OSError, AssertionError, KeyError):  # some need their files, which prediction does not
        return dataset.get("metainfo") or {}
