"""A trained model from its file. Every command loads one through `load_trained`."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.model import BaseTTAModel

from densevit.checkpoints.filling import load_backbone, load_model
from densevit.checkpoints.format import check_meta, class_names
from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.published import Published, address_of, shipped_weights
from densevit.checkpoints.reading import Source, read_checkpoint, weights_in
from densevit.checkpoints.statements import meta_of, stored_config
from densevit.configure.loading import is_model_file, load_config
from densevit.configure.overrides import set_data_root
from densevit.configure.parts import image_kind_of, require_parts, test_set_of
from densevit.configure.weights import published_weights
from densevit.console import say, warn
from densevit.errors import UserError
from densevit.models.build import build_model, building, scope_of
from densevit.runtimes.file import ExportedFile, is_export
from densevit.tasks import task_of
from densevit.tasks.results import Naming
from densevit.trained.exports import exported_model
from densevit.trained.from_transformers import described_config
from densevit.trained.naming import class_count, find_naming, stated_classes
from densevit.trained.reconciling import reconcile
from densevit.trained.size_limit import SizeLimit
from densevit.trained.vetting import vetted_config


class ModelFile(os.PathLike[str]):
    """A source of weights that is read once, when first needed. It is `published` if a name led to it."""

    def __init__(self, source: Source, published: Published | None = None) -> None:
        self.source = address_of(source)
        is_name = self.source != os.fspath(source)
        self.published = shipped_weights()[os.fspath(source)] if is_name else published

    def __fspath__(self) -> str:
        return self.source

    __str__ = __fspath__

    @cached_property
    def checkpoint(self) -> dict[str, Any]:
        """For an export, only its `meta`, and the file as `export`."""
        if is_export(self.source):
            export = ExportedFile(self.source)
            return dict(meta=export.meta, export=export)
        checkpoint = read_checkpoint(self.source)
        if self.published:  # its listing pairs it with today's config; the stored one may predate that
            checkpoint["meta"] = dict(meta_of(checkpoint), cfg=None)
        return checkpoint

    def config(self, options: Mapping[str, Any] | None, with_data: bool) -> Config:
        """The file's own, with `options`. Unless `with_data`, it has only what prediction needs."""
        stored = stored_config(self.checkpoint) or described_config(self)
        if stored is None:
            raise UserError(
                f"{self} holds no config as plain data, so it does not say what model it is. Name the config "
                "first, and then the weights."
            )
        config = vetted_config(stored, self, with_data)
        root, work_dir = test_set_of(config).get("data_root"), Path(str(stored.get("work_dir")))
        if isinstance(root, str) and not os.path.exists(root) and not work_dir.is_absolute():
            # Both paths were relative to the folder in which training ran, so the file's place tells that.
            place = Path(self).expanduser().absolute().parent
            for ran_in in place.parents:
                if ran_in / work_dir == place and (ran_in / root).is_dir():
                    set_data_root(config, ran_in / root)
        if kind := image_kind_of(config):  # for options to change
            config.image_kind = deepcopy(kind)
        return load_config(config, options)


@dataclass
class TrainedModel:
    """`model` is on the CPU, in evaluation mode. `config` is the one given, after the file overruled it."""

    config: Config
    model: Any
    meta: Mapping[str, Any]

    @cached_property
    def naming(self) -> Naming:
        with scope_of(self.config):
            return find_naming(self.config, self.model, self.meta)


def open_model(
    config: Source | Config | None,
    weights: Source | None,
    options: Mapping[str, Any] | None = None,
    data_root: Source | None = None,
    with_data: bool = False,
) -> tuple[Config, ModelFile]:
    """From the forms that commands take: a config and weights, a model's file, or a model's name."""
    if config is not None and weights is not None:
        found, file = load_config(config, options), _model_file(weights)
    elif (alone := weights or config) and not isinstance(alone, Config) and is_model_file(alone):
        file = ModelFile(alone)
        found = file.config(options, with_data)
    elif alone and not isinstance(alone, Config) and (published := published_weights(alone)):
        found, file = load_config(alone, options), ModelFile(published.source, published)
    else:
        name = f"the config {alone}" if isinstance(alone, str | os.PathLike) else "this config"
        raise UserError(
            f"No trained weights are published for {name}, and a config holds no weights. Train it, and give "
            "the model's file, alone or after the config. The model zoo lists the names that have weights."
        )
    if data_root:
        set_data_root(found, data_root)
    task_of(found).mend(found)
    return found, file


def load_trained(config: Config, weights: Source, backbone_only: bool = False) -> TrainedModel:
    """The model as it was trained, or a `UserError`. With `backbone_only`, the rest stays random."""
    require_parts(config, "model")
    weights = file = _model_file(weights)
    checkpoint = file.checkpoint
    del file.checkpoint  # with an optimiser's state it is three times the model, and callers keep the file
    check_meta(checkpoint, weights)
    config = deepcopy(config)
    overruled, changed = ([], []) if backbone_only else reconcile(config, checkpoint, weights)
    if is_export(weights):
        model = exported_model(config, checkpoint["export"], changed)
    else:
        model = _filled_model(config, weights, checkpoint, backbone_only)
    for line in overruled:
        warn(f"{line}, which is used.")
    for line in changed:
        say(line)
    meta = meta_of(checkpoint)
    if not backbone_only and not class_names(meta):
        meta = dict(meta, CLASSES=stated_classes(meta, weights, class_count(config, model)))
    return TrainedModel(config, model, meta)


def _model_file(weights: Source) -> ModelFile:
    return weights if isinstance(weights, ModelFile) else ModelFile(weights)


def _filled_model(config: Config, weights: Source, checkpoint: dict[str, Any], backbone_only: bool) -> Any:
    with building("model"), SizeLimit(weights_in(checkpoint), weights):
        model = build_model(config).eval()
    if not backbone_only:
        load_model(model.module if isinstance(model, BaseTTAModel) else model, weights, checkpoint)
    elif hasattr(model, "backbone"):
        load_backbone(model.backbone, weights, checkpoint)
        adopt_normalisation(model, weights, checkpoint)
    return model
