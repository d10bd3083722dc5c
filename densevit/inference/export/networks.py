"""Models as plain functions of a batch of levels from 0 to 255, which is what an exported graph computes."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmcv.cnn import ConvModule
from mmengine import Config
from mmengine.model import ImgDataPreprocessor
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import fuse_conv_bn_eval

from densevit.checkpoints.bands import bands_of
from densevit.checkpoints.filling import load_backbone
from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.reading import Source, read_checkpoint
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import image_kind_of, test_set_of, type_name
from densevit.errors import UserError
from densevit.layers.convolutions import Conv2d
from densevit.models.backbones import catalogue, create_backbone
from densevit.models.backbones.base import Backbone, Weights
from densevit.models.build import model_class
from densevit.registry import MODELS, import_package
from densevit.runtimes.graph import swaps_channels
from densevit.tasks import task_of
from densevit.trained import TrainedModel, load_trained, open_model


class Network(nn.Module):
    """A backbone's maps, or the named tensors that a model's `exported` gives for a normalised batch."""

    def __init__(
        self,
        model: Any,
        preprocessor: Any,
        image_kind: Mapping[str, Any] | None = None,
        trained: TrainedModel | None = None,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.preprocessor: Any = preprocessor
        self.channels, self.image_kind, self.trained = bands_of(model), image_kind, trained
        self.eval()
        _fold_norms(model)

    @property
    def one_size(self) -> Sequence[int] | None:
        """The height and width of every image after the test pipeline, for a model that is made for one."""
        if self.trained is None:
            return None
        config, task = self.trained.config, task_of(self.trained.config)
        if not task.dense:
            return task.usual_size(config)
        match [step for step in test_set_of(config).get("pipeline", ()) if "Resize" in type_name(step)]:
            case [{"scale": (width, height), "keep_ratio": False}] if hasattr(self.model, "exports_one_size"):
                return height, width
        return None

    @property
    def usual_size(self) -> Sequence[int]:
        """For a graph that cannot have free sizes."""
        backbone = getattr(self.model, "backbone", self.model)
        return getattr(backbone, "image_size", None) or getattr(self.preprocessor, "size", None) or (512, 512)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        images = images.flip(1) if swaps_channels(self.preprocessor, images) else images
        images = (images - getattr(self.preprocessor, "mean", 0.0)) / getattr(self.preprocessor, "std", 1.0)
        if hasattr(self.model, "exported"):
            return self.model.exported(images)
        return {
            f"stage{index}": x for index, x in zip(self.model.out_indices, self.model(images), strict=True)
        }


def backbone_network(backbone: Backbone) -> Network:
    """A backbone without a config, normalised as for its family's published weights."""
    weights = backbone.imagenet.get(str(backbone.arch), Weights(""))
    return Network(backbone, ImgDataPreprocessor(weights.mean, weights.std, bgr_to_rgb=True))


def is_backbone(name: object) -> bool:
    return isinstance(name, str) and name in catalogue()


def named_backbone(name: str, weights: Source | None, options: Mapping[str, Any] | None) -> Network:
    if options or not weights:
        raise UserError(f"{name} names a backbone, which takes weights and no --cfg-options.")
    backbone, checkpoint = create_backbone(name), read_checkpoint(weights)
    load_backbone(backbone, weights, checkpoint)
    network = backbone_network(backbone)
    adopt_normalisation(network, weights, checkpoint)
    return network


def network_of(
    name: Source | Config,
    weights: Source | None,
    options: Mapping[str, Any] | None = None,
    data_root: Source | None = None,
    backbone_only: bool = False,
) -> Network:
    """For a model's file, or a config and weights."""
    try:
        config, weights = open_model(name, weights, options, data_root, with_data=True)
    except UserError:  # a data set or a metric of the user's own, which only `test` needs
        config, weights = open_model(name, weights, options, data_root)
    if not backbone_only:
        _use_our_parts(config)
    trained = load_trained(config, weights, backbone_only)
    model, kind = trained.model, image_kind_of(trained.config)
    if backbone_only:
        if not isinstance(getattr(model, "backbone", None), Backbone):
            raise UserError("--backbone-only exports densevit's backbones, and this model has another.")
        return Network(model.backbone, model.data_preprocessor, kind)
    if not hasattr(model, "exported"):
        raise UserError(
            f"Cannot export this {type(model).__name__}: export covers segmentors, classifiers, Mask R-CNN, "
            "RetinaNet, densevit.RFDETR and densevit.DETR, which also takes the weights of mmdet's DETR. "
            "Add --backbone-only to export its backbone."
        )
    return Network(model, model.data_preprocessor, kind, trained)


def _use_our_parts(config: Config) -> None:
    """Our subclass of a host's part has its arguments and weights, and knows its graph."""
    import_package(f"densevit.models.{task_of(config).name}")
    for part in dicts_in(config.get("model")):
        if ours := MODELS.module_dict.get(type_name(part)):
            stock = model_class(config, part)
            if isinstance(stock, type) and issubclass(ours, stock):
                part["type"] = f"densevit.{ours.__name__}"


def _fold_norms(model: nn.Module) -> None:
    """The exporter folds a norm into a convolution just before it, but not into the sum of several."""
    for block in model.modules():
        if not (isinstance(block, ConvModule) and type(block.conv) in (nn.Conv2d, Conv2d)):
            continue
        follows = block.order[:2] == ("conv", "norm") and not block.with_spectral_norm
        if follows and isinstance(block.norm, _BatchNorm) and block.norm.track_running_stats:
            block.conv = fuse_conv_bn_eval(block.conv, block.norm)
            setattr(block, block.norm_name, nn.Identity())
