"""Weights work only on pixels normalised as in their training, so a model takes that over with them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from mmengine.model import BaseDataPreprocessor
from torch import nn

from densevit.checkpoints.reading import Source
from densevit.console import say

Normalisation = dict[str, list[float]]  # the "mean" and "std" of RGB pixels from 0 to 255


def normalisation_of(model: nn.Module) -> Normalisation | None:
    """What a checkpoint keeps as `meta["normalisation"]`."""
    return next(map(_read, _rgb_preprocessors(model)), None)


def adopt_normalisation(model: nn.Module, source: Source, checkpoint: Mapping[str, Any]) -> None:
    """Gives the model the normalisation that our checkpoint, or a Hugging Face repository, states."""
    stated = (checkpoint.get("meta") or {}).get("normalisation")
    if not stated and str(source).startswith("hf:"):
        stated = _from_hugging_face(str(source).removeprefix("hf:"))
    if not stated:
        return
    for preprocessor in _rgb_preprocessors(model):
        own, wanted = (
            torch.tensor([values["mean"], values["std"]]) for values in (_read(preprocessor), stated)
        )
        if not torch.allclose(own, wanted, atol=0.01):
            preprocessor.mean.copy_(wanted[0].view_as(preprocessor.mean))
            preprocessor.std.copy_(wanted[1].view_as(preprocessor.std))
            mean, std = ([round(value, 2) for value in stated[key]] for key in ("mean", "std"))
            say(f"Normalising by mean {mean} and std {std}, as {source} expects.")


def _read(preprocessor: Any) -> Normalisation:
    return dict(mean=preprocessor.mean.flatten().tolist(), std=preprocessor.std.flatten().tolist())


def _rgb_preprocessors(model: nn.Module) -> Iterator[Any]:
    for module in model.modules():
        if isinstance(module, BaseDataPreprocessor) and getattr(module, "mean", torch.empty(0)).numel() == 3:
            # mmdet's and mmseg's names for bgr_to_rgb. A classifier's samples are RGB already.
            switches = (getattr(module, name, True) for name in ("_channel_conversion", "channel_conversion"))
            if all(switches):
                yield module


def _from_hugging_face(repository: str) -> Normalisation | None:
    from huggingface_hub import hf_hub_download

    def read(file: str) -> dict[str, Any]:
        return json.loads(Path(hf_hub_download(repository, file)).read_bytes())

    with suppress(Exception):  # no such file or key, or no network; the hub's errors share no base class
        if timm := read("config.json").get("pretrained_cfg"):
            mean, std = timm["mean"], timm["std"]
        else:
            transformers = read("preprocessor_config.json")
            mean, std = transformers["image_mean"], transformers["image_std"]
        return dict(mean=[255 * value for value in mean], std=[255 * value for value in std])
    return None
