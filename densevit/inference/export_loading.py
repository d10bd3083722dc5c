"""From a config or a backbone's name, and weights, to the network that is exported."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mmengine.registry import DefaultScope

from densevit.checkpoints.filling import load_backbone, load_model
from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.reading import Source, read_checkpoint
from densevit.configure.loading import load_config
from densevit.configure.overrides import datasets_in
from densevit.engine.runner import building
from densevit.errors import UserError
from densevit.inference.naming import count_classes, find_naming
from densevit.inference.networks import Network, backbone_network, network_of
from densevit.models.backbones import catalogue, create_backbone
from densevit.models.build import build_model


class Loaded(NamedTuple):
    network: Network
    classes: Sequence[str] | None
    size: Sequence[int]  # for a graph that cannot have free sizes


def load_network(name: str, weights: Source, options: Mapping[str, Any], backbone_only: bool) -> Loaded:
    if name in catalogue():
        if options:
            raise UserError(f"--cfg-options needs a config, and {name} names a backbone.")
        backbone = create_backbone(name)
        return _with_backbone(backbone_network(backbone), weights, _size(backbone))
    config = load_config(name, options)
    if "model" not in config:
        raise UserError(f"The config {name} has no model.")
    with building("model"):
        model = build_model(config)
    network = network_of(model, backbone_only)
    size = _size(model.backbone, getattr(model.data_preprocessor, "size", None))
    if backbone_only:
        return _with_backbone(network, weights, size)
    dataset = next(iter(datasets_in(config.get("test_dataloader"))), {"type": "BaseDataset"})
    with DefaultScope.overwrite_default_scope(config.get("default_scope")):
        naming = find_naming(count_classes(config, model), dataset, load_model(model, weights))
    return Loaded(network, naming.classes, size)


def _with_backbone(network: Network, weights: Source, size: Sequence[int]) -> Loaded:
    load_backbone(network.model, weights)
    adopt_normalisation(network, weights, read_checkpoint(weights))
    return Loaded(network, None, size)


def _size(backbone: object, crop: Sequence[int] | None = None) -> Sequence[int]:
    return getattr(backbone, "image_size", None) or crop or (512, 512)
