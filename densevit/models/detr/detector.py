"""DETR (Carion et al., 2020) as an mmdet detector."""

from collections.abc import Mapping
from typing import Any, ClassVar

from mmdet.registry import MODELS as HOST_MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn

from densevit.checkpoints.detr import convert_detr
from densevit.checkpoints.reading import State
from densevit.errors import UserError
from densevit.models.build import build_part
from densevit.models.detection.graphs import padded
from densevit.models.detr.base import QueryDetector
from densevit.models.detr.heads import PredictionHeads, detections
from densevit.models.detr.loss import HungarianLoss
from densevit.models.detr.positions import padding_mask
from densevit.models.detr.samples import targets_of, unpadded_sizes
from densevit.models.detr.transformer import DETRTransformer
from densevit.ops.upload import upload
from densevit.registry import MODELS

Part = Mapping[str, Any] | nn.Module


@MODELS.register_module()
class DETR(QueryDetector):
    """A backbone's last map, a 1x1 projection, the transformer, and shared heads on every decoder layer.

    Args:
        backbone, transformer, criterion: Configs or modules. The last two default to the paper's.
        in_channels: Those of the backbone's last map, for a backbone without `out_channels`.
    """

    masks_padding = True
    reads_last_map = True  # and sizes itself for it
    recipe: ClassVar = dict(rate_batch=16)  # as in the authors' command for one machine

    def __init__(
        self,
        backbone: Part,
        num_classes: int = 80,
        transformer: Part | None = None,
        criterion: Part | None = None,
        in_channels: int | None = None,
        data_preprocessor: Part | None = None,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        self.num_classes = num_classes
        self.backbone = build_part(backbone, HOST_MODELS)
        if in_channels is None and not hasattr(self.backbone, "out_channels"):
            raise UserError(
                f"Set model.in_channels to the channels of {type(self.backbone).__name__}'s last map."
            )
        self.transformer = DETRTransformer() if transformer is None else build_part(transformer, HOST_MODELS)
        self.projection = nn.Conv2d(in_channels or self.backbone.out_channels[-1], self.transformer.width, 1)
        self.heads = PredictionHeads(self.transformer.width, num_classes)
        self.criterion = HungarianLoss() if criterion is None else build_part(criterion, HOST_MODELS)

    def decode(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        """(layers, batch, queries, width), for the heads. `sizes` are the unpadded (height, width)s."""
        features = self.projection(self.extract_feat(images)[-1])
        padding = None if sizes is None else padding_mask(sizes, images.shape[2:], features.shape[2:])
        return self.transformer(features, padding)

    def _forward(self, images: Tensor, samples: list[DetDataSample] | None = None) -> tuple[Tensor, Tensor]:
        """Every decoder layer's logits and boxes."""
        return self.heads(self.decode(images, unpadded_sizes(samples or [], images.shape[2:], images.device)))

    def loss(self, images: Tensor, samples: list[DetDataSample]) -> dict[str, Tensor]:
        targets = targets_of(
            [sample.gt_instances for sample in samples], [sample.img_shape for sample in samples]
        )
        return self.criterion(*self._forward(images, samples), targets)

    def predict(
        self, images: Tensor, samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        states = self.decode(images, unpadded_sizes(samples, images.shape[2:], images.device))
        logits, boxes = self.heads(states[-1])
        sizes = []
        for sample in samples:
            x_scale, y_scale = sample.get("scale_factor", (1, 1)) if rescale else (1, 1)
            sizes.append((sample.img_shape[0] / y_scale, sample.img_shape[1] / x_scale))
        found = zip(*detections(logits, boxes, upload(sizes, images.device)), strict=True)
        results = [
            InstanceData(bboxes=corners, scores=scores, labels=labels) for corners, scores, labels in found
        ]
        return self.add_pred_to_datasample(samples, results)

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        """Corners are fractions of the image, so they hold for the original as for its resized copy."""
        sizes = None
        if getattr(self.data_preprocessor, "pad_size_divisor", 1) > 1:
            images, limits = padded(images, self.data_preprocessor)
            sizes = limits[None, :2].flip(1)
        logits, boxes = self.heads(self.decode(images, sizes)[-1])
        found = detections(logits, boxes, images.new_ones(1, 2))
        return dict(zip(("boxes", "scores", "labels"), found, strict=True))

    @staticmethod
    def make_room(options: dict[str, Any], objects: int) -> None:
        """Edits the model's config so that it can find this many objects in an image."""
        transformer = options.setdefault("transformer", dict(type="densevit.DETRTransformer"))
        transformer["num_queries"] = max(transformer.get("num_queries", 100), objects)

    @staticmethod
    def published(options: Mapping[str, Any]) -> str | None:
        """The COCO detector to fine-tune, if one is published for the model's config."""
        backbone = options["backbone"]
        if backbone["type"] != "densevit.FrozenResNet" or backbone.get("arch") not in ("r50", "r101"):
            return None
        return f"hf:facebook/detr-resnet-{backbone['arch'][1:]}{'-dc5' if backbone.get('dilated') else ''}"

    @staticmethod
    def follow_transformers(options: dict[str, Any], stated: Mapping[str, Any]) -> None:
        """Edits the model's config to say what transformers' config.json does, where shapes do not tell."""
        if stated.get("model_type") == "detr":
            options["backbone"]["dilated"] = bool(stated.get("dilation"))
            if "transformer" in options:
                options["transformer"].update(heads=stated.get("encoder_attention_heads", 8), pre_norm=False)

    def convert_weights(self, state: State) -> State:
        return convert_detr(state, self.num_classes)
