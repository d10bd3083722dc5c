"""Models as plain functions of a batch of levels from 0 to 255, which is what an exported graph computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mmengine import Config
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn

from densevit.checkpoints.bands import bands_of
from densevit.checkpoints.filling import load_backbone
from densevit.checkpoints.normalisation import adopt_normalisation, reads_rgb
from densevit.checkpoints.reading import Source, read_checkpoint
from densevit.configure.parts import image_kind_of
from densevit.errors import UserError
from densevit.models.backbones import catalogue, create_backbone
from densevit.models.backbones.base import Backbone, Weights
from densevit.tasks import task_of
from densevit.trained import load_trained, open_model


class Network(nn.Module):
    """`graph` gives named tensors from a normalised batch, by `model`. The default is a backbone's maps."""

    def __init__(
        self,
        model: Any,
        preprocessor: Any,
        graph: Callable[[Tensor], dict[str, Tensor]] | None = None,
        classes: Sequence[str] = (),
        image_kind: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.preprocessor: Any = preprocessor
        self.graph, self.classes = graph, classes
        self.channels, self.image_kind = bands_of(model), image_kind
        self.eval()

    @property
    def usual_size(self) -> Sequence[int]:
        """For a graph that cannot have free sizes."""
        backbone = getattr(self.model, "backbone", self.model)
        return getattr(backbone, "image_size", None) or getattr(self.preprocessor, "size", None) or (512, 512)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = images if reads_rgb(self.preprocessor) or self.channels != 3 else images.flip(1)
        images = (images - getattr(self.preprocessor, "mean", 0.0)) / getattr(self.preprocessor, "std", 1.0)
        if self.graph:
            return self.graph(images)
        return {
            f"stage{index}": x for index, x in zip(self.model.out_indices, self.model(images), strict=True)
        }


def backbone_network(backbone: Backbone) -> Network:
    """A backbone without a config, normalised as for its family's published weights."""
    weights = backbone.imagenet.get(str(backbone.arch), Weights(""))
    return Network(backbone, ImgDataPreprocessor(weights.mean, weights.std, bgr_to_rgb=True))


def network_of(
    name: Source | Config, weights: Source | None, options: Mapping[str, Any] | None, backbone_only: bool
) -> Network:
    """For a model's file, a config and weights, or a backbone's name and weights."""
    if isinstance(name, str) and name in catalogue():
        if options or not weights:
            raise UserError(f"{name} names a backbone, which takes weights and no --cfg-options.")
        network, checkpoint = backbone_network(create_backbone(name)), read_checkpoint(weights)
        load_backbone(network.model, weights, checkpoint)
        adopt_normalisation(network, weights, checkpoint)
        return network
    trained = load_trained(*open_model(name, weights, options), backbone_only)
    model, kind = trained.model, image_kind_of(trained.config)
    if backbone_only:
        if not isinstance(getattr(model, "backbone", None), Backbone):
            raise UserError("--backbone-only exports densevit's backbones, and this model has another.")
        return Network(model.backbone, model.data_preprocessor, image_kind=kind)
    if graph := task_of(trained.config).graph(model):
        return Network(model, model.data_preprocessor, graph, trained.naming.classes, kind)
    raise UserError(
        f"Cannot export this {type(model).__name__}: export covers backbones, UperNet and densevit.DETR, "
        "which also takes the weights of mmdet's DETR. Add --backbone-only to export its backbone."
    )
