"""Finds what a model's labels stand for."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from mmengine import Config
from mmengine.registry import DATASETS

from densevit.checkpoints.detr import COCO_ROWS
from densevit.checkpoints.format import class_names, score_threshold
from densevit.checkpoints.reading import Source
from densevit.checkpoints.statements import repository_file
from densevit.configure.parts import class_counts, test_set_of
from densevit.console import say, warn
from densevit.data.coco import CocoDataset
from densevit.data.palette import make_palette
from densevit.errors import UserError
from densevit.tasks.drawing import Colour
from densevit.tasks.results import USUAL_THRESHOLD, Naming


def class_count(config: Config, model: object) -> int:
    return getattr(model, "num_classes", 0) or next((count for *_, count in class_counts(config)), 0)


def stated_classes(meta: Mapping[str, Any], source: Source, count: int) -> Sequence[str] | None:
    """The names in a checkpoint's `meta`, or the `count` of them in the config.json beside the weights."""
    if names := class_names(meta):
        return names
    with suppress(TypeError, KeyError):
        stated = repository_file(source, "config.json")
        names = stated.get("label_names") or listed_classes(stated["id2label"])  # timm's, or transformers'
        # ImageNet's folders have other names than these, and always the same order.
        if len(names) == count and names[0] != "LABEL_0" and not (count == 1000 and "tench" in names[0]):
            return tuple(map(str, names))
    return None


def listed_classes(by_id: Mapping[str, Any]) -> tuple[str, ...]:
    """transformers' `id2label`. Classes that are listed by COCO's ids lose the gaps between them."""
    names = tuple(str(by_id[str(index)]) for index in range(len(by_id)))
    is_coco = len(names) == 91 and (names[COCO_ROWS[0]], names[COCO_ROWS[79]]) == ("person", "toothbrush")
    return tuple(CocoDataset.benchmark()["classes"]) if is_coco else names


def find_naming(config: Config, model: object, meta: Mapping[str, Any]) -> Naming:
    """From a checkpoint's `meta`; else from the config's data set, if it has as many classes as the model."""
    count = class_count(config, model)
    if names := class_names(meta):
        known = meta.get("dataset_meta") or metainfo_of(test_set_of(config))
    else:
        known = metainfo_of(test_set_of(config))
        options = [known.get(key) or () for key in ("classes", "thing_classes")]
        names = next((option for option in options if count in (0, len(option))), ())
        if not names:
            message = f"Neither the weights nor the config name the {count} classes, so they go by number."
            warn(message)
        else:
            say("The weights name no classes, so the config's order is assumed. `densevit test` checks it.")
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


def metainfo_of(dataset: Mapping[str, Any]) -> Mapping[str, Any]:
    """That of a data set's config, without reading its files."""
    try:
        return DATASETS.build(dict(dataset, pipeline=[], lazy_init=True)).metainfo
    except (UserError, OSError, AssertionError, KeyError, TypeError):  # some need their files
        return dataset.get("metainfo") or {}
