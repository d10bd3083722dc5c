"""Fits a config's pipelines to the sizes of its images and of the things in them."""

import re
from copy import deepcopy
from math import prod
from typing import Any

from mmengine import Config

from densevit.adapt.framing import LARGE, Framing, Windows, choose_framing
from densevit.adapt.wishes import Wishes, recipe_of
from densevit.configure.overrides import SPLITS, datasets_in, dicts_in, split_datasets
from densevit.configure.parts import type_name
from densevit.errors import UserError
from densevit.models.build import model_class
from densevit.tasks import task_of
from densevit.tasks.base import Size, Split

Steps = list[dict[str, Any]]

JITTER, FOCUS = 1.25, 0.5
LARGEST_TILE = 800
# What a RandomWindow stands in for, and what may stay beside one.
_GEOMETRY = re.compile(r"(Random(Choice)?)?Resize|RandomCrop|RandomChoice|RandomWindow|Pad")
_OTHERS = re.compile(r"Load.*|Pack.*|RandomFlip|FilterAnnotations|PhotoMetricDistortion|YOLOXHSVRandomAug")
_SIZES = ("scale", "scales", "img_scale", "crop_size", "size")


def pipelines_of(config: Config, *splits: str) -> list[Steps]:
    """Those of the splits' data sets, and the variables that stand for them."""
    own = [dataset["pipeline"] for dataset in split_datasets(config, *splits)]
    return [steps for steps in (*own, *(config.get(f"{split}_pipeline") for split in splits)) if steps]


def fit_pipelines(config: Config, split: Split, wishes: Wishes, changes: list[str]) -> Windows:
    task, rule = task_of(config), recipe_of(config, wishes.on_gpu)
    training, testing = (pipelines_of(config, name)[0] for name in ("train", "val"))
    resize = next((step for step in testing if type_name(step) == "Resize"), {})
    if not task.dense or wishes.own_pipelines or not _is_plain(config, training, testing):
        return _scale_all(config, wishes.size, changes)
    most = _largest_window(config, training, resize)
    most = (rule.window, rule.window) if rule.window else most
    framing = choose_framing(task.extents(split), rule, rule.side or min(most), wishes.size)
    is_tiled = framing.scale is None
    # A config that squashes images is made for that one size, and one that never resizes for their own.
    if not (is_tiled or resize.get("keep_ratio") or (wishes.size and not resize)):
        return _scale_all(config, wishes.size, changes)
    test_cfg = config.model.get("test_cfg") or {}
    is_tiled = is_tiled or bool(rule.whole and prod(framing.seen) > rule.whole**2)
    if is_tiled:
        window = (min(*most, LARGEST_TILE),) * 2
    elif rule.whole:
        window = framing.window((LARGE, LARGE), 16)
    else:  # a model that slides may take no other size
        window = most if test_cfg.get("mode") == "slide" else framing.window(most)
    _train_on(config, framing, window)
    _test_on(config, framing)
    finest = framing.zoom * (framing.finest or 0)
    things = f", where small things measure {finest:.0f} pixels" if finest else ""
    changes.append(
        f"A typical image is resized by {framing.zoom:.2g}, to {framing.seen[1]}x{framing.seen[0]}{things}. "
        f"Training takes windows of {window[1]}x{window[0]} (--size)."
    )
    if is_tiled or max(framing.seen) > LARGE:
        task.set_tiles(config, window)
        changes.append("Testing and prediction take the image in tiles of that size.")
    return Windows(max(1, prod(framing.seen) // prod(window)), prod(window))


def _is_plain(config: Config, training: Steps, testing: Steps) -> bool:
    """Whether the pipelines only resize and crop. Mosaics and the like are left as they are."""
    names = [type_name(step) for step in dicts_in(training) if "type" in step]
    return (
        all(_GEOMETRY.fullmatch(name) or _OTHERS.fullmatch(name) for name in names)
        and all(re.fullmatch("Load.*|Pack.*|Resize|TiledView", type_name(step)) for step in testing)
        and not any(part.get("batch_augments") for part in dicts_in(config.model))
    )


def _largest_window(config: Config, training: Steps, resize: dict[str, Any]) -> Size:
    """The config's crop, or for whole images the most that they are resized to."""
    crops = [step.get("crop_size") for step in training if _GEOMETRY.fullmatch(type_name(step))]
    crop = next(filter(None, crops), None) or resize.get("scale") or task_of(config).usual_size(config)
    if isinstance(crop, int):
        return crop, crop
    return (crop[0], crop[1]) if any(crops) else (min(crop), max(crop))


def _train_on(config: Config, framing: Framing, window: Size) -> None:
    step = dict(
        type="densevit.RandomWindow", crop_size=window, **framing.resizing(), jitter=JITTER, focus=FOCUS
    )
    for steps in pipelines_of(config, "train"):
        steps[:] = [each for each in steps if not _GEOMETRY.fullmatch(type_name(each))]
        add_window(config, steps, step)
    for part in dicts_in([config.model, config.get("data_preprocessor")]):
        if "seg_pad_val" in part and part.get("size"):
            part["size"] = window
    if "crop_size" in config:
        config.crop_size = window
    config.train_dataloader.pop("batch_sampler", None)  # it groups images by their shape


def add_window(config: Config, steps: Steps, window: dict[str, Any]) -> None:
    """Puts a RandomWindow right after the steps that read."""
    if ignored := datasets_in(config.train_dataloader)[0].get("ignore_index"):
        window = dict(window, seg_pad_val=ignored)
    after = max((n + 1 for n, step in enumerate(steps) if type_name(step).startswith("Load")), default=0)
    steps.insert(after, type(config.model)(deepcopy(window)))


def _test_on(config: Config, framing: Framing) -> None:
    for steps in pipelines_of(config, "val", "test"):
        steps[:] = [step for step in steps if type_name(step) not in ("Resize", "TiledView")]
        steps.insert(1, type(config.model)(type="Resize", **framing.resizing(), keep_ratio=True))
    views = [step for step in dicts_in(config.get("tta_pipeline")) if type_name(step) == "Resize"]
    sides = [step.get("scale_factor") or min(step["scale"]) for step in views]
    for step, side in zip(views, sides, strict=True):
        ratio = step.pop("scale_factor", None) or side / sorted(sides)[(len(sides) - 1) // 2]
        step.pop("scale", None)
        step.update(framing.resizing(ratio), keep_ratio=True)


def _scale_all(config: Config, size: int | None, changes: list[str]) -> Windows:
    """Multiplies every size in the pipelines, so that testing gets `size`."""
    if not size:
        return Windows()
    tested = [
        step[key] for step in pipelines_of(config, "val")[0] for key in ("scale", "size") if step.get(key)
    ]
    backbone = model_class(config, config.model.get("backbone") or {})
    if not tested or getattr(backbone, "takes_one_size", False):
        raise UserError("--size cannot change this config, whose model or test pipeline has no size to set.")
    before = tested[0] if isinstance(tested[0], int) else max(tested[0])

    def scaled(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(scaled, value))
        return max(1, round(value * size / before)) if isinstance(value, int) else value

    preprocessors = [config.model.get("data_preprocessor"), config.get("data_preprocessor")]
    parts = [pipelines_of(config, *SPLITS), config.get("tta_pipeline"), preprocessors]
    for part in {id(part): part for part in dicts_in(parts)}.values():
        part.update({key: scaled(part[key]) for key in _SIZES if key in part})
    if "crop_size" in config:
        config.crop_size = scaled(config.crop_size)
    changes.append(f"Images are resized to {size} pixels in place of {before}, and every crop in step.")
    return Windows()
