"""Weights work only on pixels normalised as in their training, so a model takes that over with them."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from mmengine.model import BaseDataPreprocessor
from torch import nn

from densevit.checkpoints.bands import bands_of
from densevit.checkpoints.detectron2 import NORMALISATION, is_detectron2
from densevit.checkpoints.reading import Source, weights_in
from densevit.checkpoints.statements import meta_of, repository_file, stored_config
from densevit.console import say
from densevit.errors import UserError

# The "mean" and "std" of pixels from 0 to 255. They are in RGB order, unless there is a true "bgr".
Normalisation = dict[str, Any]
_NONE = dict(mean=[0.0] * 3, std=[1.0] * 3)


def normalisation_of(model: nn.Module) -> Normalisation | None:
    """What a checkpoint keeps as `meta["normalisation"]`."""
    found = next((_read(part) for part in _preprocessors(model) if hasattr(part, "mean")), None)
    return {key: found[key] for key in _NONE} if found and bands_of(model) != 3 else found


def adopt_normalisation(model: nn.Module, source: Source, checkpoint: Mapping[str, Any]) -> None:
    """Gives the model the normalisation that the weights state, if they do."""
    if stated := _stated(checkpoint, source):
        set_normalisation(model, source, stated)


def set_normalisation(model: nn.Module, source: Source, stated: Normalisation) -> None:
    """Refuses a model that is given the other channel order, or does not normalise."""
    for preprocessor in _preprocessors(model):
        own, wanted = _read(preprocessor), _as_tensor(stated, source)
        if bands_of(model) != 3:  # its bands have no colours, and share one mean and one deviation
            wanted = wanted.mean(1, keepdim=True)
            for key in filter(partial(hasattr, preprocessor), _NONE):  # a config for colours gives three
                setattr(preprocessor, key, getattr(preprocessor, key).float().mean(0, keepdim=True))
        elif own.get("bgr", False) != bool(stated.get("bgr")):
            order = "BGR" if stated.get("bgr") else "RGB"
            raise UserError(
                f"{source} was trained on {order} pixels, and this model is given the other order. Set "
                f"model.data_preprocessor.bgr_to_rgb={order == 'RGB'}, or use other weights."
            )
        if not torch.allclose(_as_tensor(own, source), wanted, atol=0.01):
            mean, std = ([round(value, 3) for value in row] for row in wanted.tolist())
            if not hasattr(preprocessor, "mean"):  # a pipeline may normalise, which cannot be seen here
                raise UserError(
                    f"{source} was trained on normalised pixels, and this model does not normalise. Give "
                    f"model.data_preprocessor mean={mean} and std={std}."
                )
            preprocessor.mean, preprocessor.std = wanted.view(2, -1, 1, 1).to(preprocessor.mean.device)
            say(f"Normalising by mean {mean} and std {std}, as {source} expects.")


def reads_rgb(preprocessor: nn.Module) -> bool:
    """mmdet's and mmseg's pipelines give BGR, which these switches make RGB. A classifier's give RGB."""
    return all(getattr(preprocessor, name, True) for name in ("_channel_conversion", "channel_conversion"))


def _stated(checkpoint: Mapping[str, Any], source: Source) -> Normalisation | None:
    """From our checkpoint, the config in a host's, the file's layout, or a Hugging Face repository."""
    if stated := meta_of(checkpoint).get("normalisation"):
        return stated
    if config := stored_config(checkpoint):
        options = config["model"].get("data_preprocessor") or config.get("data_preprocessor")
        if not isinstance(options, dict) or not options.get("mean"):  # its pipeline may have done it
            return None
        is_rgb = options.get("bgr_to_rgb") or options.get("rgb_to_bgr") or options.get("to_rgb")
        is_bgr = bool(config.get("default_scope")) and not is_rgb
        return dict(mean=options["mean"], std=options.get("std"), bgr=is_bgr)
    if is_detectron2(weights_in(checkpoint)):
        return NORMALISATION
    found = repository_file(source, "config.json").get("pretrained_cfg")  # timm's
    found = found or repository_file(source, "preprocessor_config.json")
    mean, std = (found.get(key) or found.get(f"image_{key}") for key in ("mean", "std"))
    if not (mean and std and found.get("do_normalize", True)):
        return None
    return dict(mean=(255 * np.ravel(mean)).tolist(), std=(255 * np.ravel(std)).tolist())


def _read(preprocessor: Any) -> Normalisation:
    own = {key: getattr(preprocessor, key).flatten().tolist() for key in _NONE if hasattr(preprocessor, key)}
    own = {key: values * 3 if len(values) == 1 else values for key, values in own.items()}
    return _NONE | own | ({} if reads_rgb(preprocessor) else dict(bgr=True))


def _as_tensor(stated: Any, source: Source) -> torch.Tensor:
    try:
        values = torch.tensor([stated["mean"], stated["std"]], dtype=torch.float32).expand(2, 3).clone()
        if values.isfinite().all() and values[1].all():
            return values
    except (TypeError, ValueError, KeyError, RuntimeError):
        pass
    raise UserError(f"{source} states no usable mean and deviation for colour images. Use other weights.")


def _preprocessors(model: nn.Module) -> Iterator[Any]:
    """The innermost ones that take colour images, or treat all bands alike."""
    for module in model.modules():
        is_inner = not hasattr(module, "data_preprocessor") and type(module) is not BaseDataPreprocessor
        if isinstance(module, BaseDataPreprocessor) and is_inner and len(_read(module)["mean"]) == 3:
            yield module
