"""What `densevit benchmark` compares: configs, models' files and bare backbones."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.adapt.backbone_swap import swap_backbone
from densevit.checkpoints.published import name_of, shipped_weights
from densevit.checkpoints.reading import mirrored
from densevit.configure.loading import is_model_file, load_config
from densevit.configure.overrides import set_data_root
from densevit.engine.session import session
from densevit.errors import UserError
from densevit.models.backbones import catalogue
from densevit.runtimes.file import is_export
from densevit.trained import ModelFile, load_trained, open_model

CLASSIFIER = "deit_small_imagenet"  # what a bare backbone is measured in
OPTIMISER = dict(type="OptimWrapper", optimizer=dict(type="AdamW", lr=1e-4))  # a file's own is not trusted


@dataclass
class Entry:
    """It is scored if it has `weights`."""

    name: str
    config: Config
    weights: ModelFile | None = None


@session()
def open_entry(
    name: str,
    weights: str | None = None,
    data_root: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Entry:
    """With `data_root` and no `weights`, a name stands for its published ones. None is downloaded here."""
    if name in catalogue():
        return _backbone(name, weights, data_root, options)
    if is_model_file(name):
        return _file(name, weights, data_root, options)
    config, file = (
        open_model(name, weights, options, data_root)
        if weights or data_root
        else (load_config(name, options), None)
    )
    return Entry(Path(config.filename).stem, config, file)


def _backbone(
    name: str, weights: str | None, data_root: str | None, options: Mapping[str, Any] | None
) -> Entry:
    swap_backbone(config := load_config(CLASSIFIER), name)
    config, (family, arch) = load_config(config, options), catalogue()[name]
    if data_root:
        set_data_root(config, data_root)
    if weights or not data_root:
        return Entry(name, config, ModelFile(weights) if weights else None)
    if arch not in family.imagenet:
        raise UserError(f"{name} has no published weights to score. Give --weights, or drop --data-root.")
    address = family.imagenet[arch].source
    known = shipped_weights().get(name_of(address) or "")
    return Entry(name, config, ModelFile(mirrored(address), known))


def _file(name: str, weights: str | None, data_root: str | None, options: Mapping[str, Any] | None) -> Entry:
    if is_export(name):
        raise UserError(f"{name} is an export, and benchmark times models in torch. Give its checkpoint.")
    try:
        config, file = open_model(name, None, options, data_root, with_data=True)
    except UserError:  # a data set or a metric of the user's own, which timing does not need
        if weights or data_root:
            raise
        config, file = open_model(name, None, options)
    config = load_trained(config, file).config  # only a model that the file fills is built again
    config.optim_wrapper = OPTIMISER
    return Entry(name, config, ModelFile(weights) if weights else file if data_root else None)
