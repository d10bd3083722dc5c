"""Adapts a config to the bands and the values of its training images."""

import math
import re
from collections import Counter
from typing import Any

import numpy as np
from mmengine import Config

from densevit.configure.overrides import dicts_in
from densevit.configure.parts import arguments_of, image_loaders, steps_for_testing, type_name
from densevit.data.decoding import Raster, open_pixels
from densevit.data.image_kind import ImageKind, Profile, flatness, mismatch
from densevit.data.value_range import sample_of, shared_if_alike, usual_range
from densevit.errors import UserError
from densevit.models.backbones.base import Weights
from densevit.models.build import model_class
from densevit.tasks import task_of
from densevit.tasks.base import Split

_IMAGES, _VALUES = 100, 2**22  # the most that the range is learnt from
# The hosts' steps that are written for three colours.
_FOR_COLOURS = re.compile(
    r"PhotoMetricDistortion|YOLOXHSVRandomAug|RandomGrayscale|RGB2Gray|Color|Contrast|Equalize|Albu"
    r"|(Cached)?(Mosaic|MixUp)|RandomMosaic|RandomAffine|RandomCenterCropPad|Expand|AutoAugment|RandAugment"
)


def adapt_to_images(config: Config, splits: list[Split], changes: list[str]) -> None:
    """`splits` are surveyed, and begin with the training one."""
    options = _learn([split.dataset.profiles for split in splits])
    before, kind = config.pop("image_kind", None), ImageKind.of(options)
    for step in image_loaders(config):
        step.pop("kind", None)
        step.update(dict(kind=dict(options)) if options else {})
    if options and kind:
        config.image_kind = options
        low, high = kind.bounds
        spread = f", with values from {low.min():g} to {high.max():g}" * ("high" in options)
        changes.append(f"The images have {kind}{spread} (image_kind).")
    channels = kind.channels if kind else 3
    if channels != 3 or (before and ImageKind(**before).channels != 3):
        _set_channels(config, channels, changes)


def _learn(splits: list[dict[str, Profile]]) -> dict[str, Any] | None:
    """The config's `image_kind`, by the commonest kind of image. None for pictures."""
    if not (trained := splits[0]):
        return None
    kinds = Counter((each.bands, each.dtype, each.shown == each.bands) for each in trained.values())
    bands, dtype, is_picture = kinds.most_common(1)[0][0]
    if dtype == "uint8":
        return None if is_picture else dict(bands=bands, dtype=dtype)
    shape, every = ImageKind(bands, dtype), [each for split in splits for each in split.values()]
    is_mixed = any(mismatch(shape, each) for each in every)
    if is_mixed and not any(mismatch(None, each) or flatness(None, each) for each in every):
        return None  # pictures of 16 bits among others
    paths = [path for path, each in trained.items() if not mismatch(shape, each)]
    paths = paths[:: math.ceil(len(paths) / _IMAGES)]
    samples = []
    for path in paths:
        with open_pixels(path) as raster:
            assert isinstance(raster, Raster)
            samples.append(sample_of(raster, bands, _VALUES // (max(bands, 4) * len(paths))))
    ranges = np.array([usual_range(np.concatenate(band))[:2] for band in zip(*samples, strict=True)]).T
    low, high = zip(*(_rounded(a, b, dtype) for a, b in shared_if_alike(ranges).T.tolist()), strict=True)
    one = len(low) == 1
    options: dict[str, Any] = dict(bands=bands, dtype=dtype)
    options.update(low=low[0] if one else [*low], high=high[0] if one else [*high])
    kind = ImageKind(**options)
    blanks = np.mean([bool(flatness(kind, each)) for each in trained.values() if not mismatch(kind, each)])
    return options | (dict(blanks=float(f"{blanks:.1g}")) if 0 < blanks <= 0.5 else {})


def _rounded(low: float, high: float, dtype: str) -> tuple[float, float]:
    if np.dtype(dtype).kind != "f":
        return math.floor(low), math.floor(high) + 1
    high = high if high > low else low + max(abs(low), 1)
    digits = 3 - math.floor(math.log10(high - low))
    return round(low, digits), round(high, digits)


def _set_channels(config: Config, channels: int, changes: list[str]) -> None:
    model = config.model
    reader = model.get("backbone") or model
    arguments = arguments_of(model_class(config, reader))
    if "in_channels" not in arguments:
        raise UserError(
            f"The images have {channels} bands, and {reader['type']} has no in_channels to take them. "
            "Choose another with --backbone, such as swin_tiny."
        )
    reader["in_channels"] = channels
    if channels != 3 and "frozen_stages" in arguments:  # or the first layer could not tell the bands apart
        reader["frozen_stages"] = -1
    holder = config if "data_preprocessor" in config and "data_preprocessor" not in model else model
    preprocessor = holder.setdefault("data_preprocessor", {})
    for key in ("mean", "std"):
        values = getattr(Weights, key) if channels == 3 else preprocessor.get(key) or getattr(Weights, key)
        preprocessor[key] = [*values] if channels == 3 else [round(float(np.mean(values)), 3)]
    if task_of(config).dense:
        preprocessor.pop("rgb_to_bgr", None)
        preprocessor["bgr_to_rgb"] = channels == 3
    changes.append(f"The first layer takes {channels} channels, and pretrained weights are spread over them.")
    if channels != 3:
        _fit_steps(config, changes)


def _fit_steps(config: Config, changes: list[str]) -> None:
    removed, is_segmentor = set(), config.get("default_scope") == "mmseg"
    # A segmentor tests with densevit.Pad, which takes any bands unless it is given a fill.
    tested = [*steps_for_testing(config), *dicts_in(config.get("test_pipeline"))] if is_segmentor else []
    ours = {id(step) for step in tested if "pad_val" not in step}
    for part in [*dicts_in(list(config.values())), config]:
        for key, steps in list(part.items()):
            if not (key.endswith("pipeline") and isinstance(steps, list)):
                continue
            for step in dicts_in(steps):
                if type_name(step) == "PhotoMetricDistortion" and is_segmentor:
                    step["type"] = "densevit.PhotoMetricDistortion"
                elif type_name(step) == "Pad" and id(step) not in ours:
                    _pad_with_zeros(step)
            unfit = [step for step in steps if _FOR_COLOURS.fullmatch(step["type"].removeprefix("mmdet."))]
            removed |= set(map(type_name, unfit))
            part[key] = [step for step in steps if step not in unfit]
    if removed:
        changes.append(f"Steps that need three colours are left out: {', '.join(sorted(removed))}.")


def _pad_with_zeros(step: dict[str, Any]) -> None:
    """mmcv repeats a whole number for each band, and OpenCV takes four. It passes a float on as it is."""
    values = step.get("pad_val")
    step["pad_val"] = dict(values if isinstance(values, dict) else dict(seg=255), img=0.0)
