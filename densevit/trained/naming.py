"""Finds what a model's labels stand for."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS

from densevit.checkpoints.format import class_names, score_threshold
from densevit.configure.parts import class_counts, test_set_of
from densevit.console import warn
from densevit.data.palette import make_palette
from densevit.errors import UserError
from densevit.tasks.drawing import Colour
from densevit.tasks.results import USUAL_THRESHOLD, Naming


def find_naming(config: Config, model: object, meta: Mapping[str, Any]) -> Naming:
    """From a checkpoint's `meta`; else from the config's data set, if it has as many classes as the model."""
    count = getattr(model, "num_classes", 0) or next((count for *_, count in class_counts(config)), 0)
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
    ids = tuple(known.get("category_ids") or ())
    colours = _colours(known.get("palette"), len(classes))
    threshold = USUAL_THRESHOLD if (stored := score_threshold(meta)) is None else stored
    return Naming(classes, colours, ids if len(ids) == len(classes) else None, threshold)


def _colours(palette: Any, count: int) -> tuple[Colour, ...]:
    """The palette's, if it has an RGB colour for each class. mmdet's may also be a name or one colour."""
    with suppress(TypeError, ValueError):  # bytes are from 0 to 255
        if len(palette) >= count:
            return tuple(tuple(bytes(map(int, (r, g, b)))) for r, g, b in palette[:count])
    return tuple(make_palette(count))


def _metainfo(dataset: Mapping[str, Any]) -> Mapping[str, Any]:
    try:
        return DATASETS.build(dict(dataset, pipeline=[], lazy_init=True)).metainfo
    except (UserError, OSError, AssertionError, KeyError):  # some need their files, which prediction does not
        return dataset.get("metainfo") or {}
