"""RF-DETR as an mmdet detector."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS as HOST_MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from densevit.checkpoints.reading import State
from densevit.checkpoints.rfdetr import convert_rfdetr, first_groups, stated_options
from densevit.errors import UserError
from densevit.models.build import build_part
from densevit.models.detection.graphs import padded
from densevit.models.detection.sampling import have_masks
from densevit.models.detr.base import QueryDetector
from densevit.models.detr.boxes import cxcywh_to_xyxy
from densevit.models.detr.detector import Part
from densevit.models.detr.loss import HungarianLoss
from densevit.models.detr.masks import Masks
from densevit.models.detr.matcher import HungarianMatcher
from densevit.models.detr.samples import targets_of
from densevit.models.rfdetr.backbone import WindowedDINOv2
from densevit.models.rfdetr.decoder import Decoded, Decoder, DecoderLayer
from densevit.models.rfdetr.mask_head import STRIDE, MaskHead
from densevit.models.rfdetr.projector import Projector
from densevit.ops.upload import upload
from densevit.registry import MODELS

PIXELS_PER_POINT = 16  # the mask loss reads one point for this many logits


@MODELS.register_module()
class RFDETR(QueryDetector):
    """A backbone, the projector, two-stage deformable decoding and, with `mask_head`, instance masks.

    Args:
        backbone, criterion: Configs or modules. The criterion defaults to the paper's.
        num_queries: The queries in a group, and the number of detections.
        groups: The groups of queries in training. Prediction uses the first.
        width, hidden: The channels of every token, and those inside the decoder's MLPs.
        heads, cross_heads, points: The heads of self-attention, and the heads of deformable attention and
            the points that each reads.
        projector_eps: That of the projector's LayerNorms. transformers' default is 1e-5.
    """

    reads_any_maps = True  # and sizes itself for them
    fixed_counts = True  # of queries, so that CUDA graphs can replay it
    needs_images = 0  # unlike DETR, it learns a small data set from a pretrained backbone alone
    exports_one_size = True  # if the test pipeline stretches every image to one

    def __init__(
        self,
        backbone: Part,
        num_classes: int = 80,
        mask_head: bool = False,
        decoder_layers: int = 3,
        num_queries: int = 300,
        groups: int = 13,
        width: int = 256,
        hidden: int = 2048,
        heads: int = 8,
        cross_heads: int = 16,
        points: int = 2,
        projector_eps: float = 1e-6,
        criterion: Part | None = None,
        data_preprocessor: Part | None = None,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor, init_cfg)
        if min(num_classes, decoder_layers, num_queries, groups, width, heads, cross_heads, points) < 1:
            raise UserError("RFDETR's numbers of classes, layers, queries, heads and so on must be positive.")
        if width % 4 or width % heads or width % cross_heads:
            raise UserError(
                f"width={width} must be a multiple of 4, heads={heads} and cross_heads={cross_heads}."
            )
        self.num_classes, self.groups = num_classes, groups
        self.backbone = build_part(backbone, HOST_MODELS)
        if not hasattr(self.backbone, "out_strides"):
            raise UserError(
                "RFDETR needs a backbone that has `out_channels` and `out_strides`, as densevit's do, "
                f"and {type(self.backbone).__name__} does not."
            )
        projector = Projector(self.backbone.out_channels, self.backbone.out_strides, width, projector_eps)
        layers = [DecoderLayer(width, heads, hidden, cross_heads, points) for _ in range(decoder_layers)]
        self.decoder = Decoder(projector, layers, width, num_classes, num_queries, groups)
        self.mask_head = MaskHead(width, decoder_layers, 4 * width) if mask_head else None
        self.criterion = _paper_loss(mask_head) if criterion is None else build_part(criterion, HOST_MODELS)

    def decode(self, images: Tensor, sizes: Tensor, all_layers: bool) -> tuple[Decoded, Masks | None]:
        """`sizes` is (batch, 2): each image's unpadded width and height."""
        stride = self.decoder.projector.stride
        decoded = self.decoder(self.extract_feat(images), sizes / stride, all_layers)
        if self.mask_head is None:
            return decoded, None
        height, width = (cells * stride // STRIDE for cells in decoded.features.shape[1:3])
        embeddings, maps, bias = self.mask_head(decoded.features, decoded.states, (height, width), all_layers)
        points = max(height, height * width // PIXELS_PER_POINT)
        return decoded, Masks(embeddings, maps, points, bias, nearest=True, border=True)

    def _forward(self, images: Tensor, samples: list[DetDataSample] | None = None) -> tuple[Tensor, ...]:
        """The last layer's logits, boxes and any masks' logits."""
        decoded, masks = self.decode(images, self._sizes(images, samples), all_layers=False)
        return decoded.logits[0], decoded.boxes[0], *([_mask_logits(masks)] if masks else [])

    def loss(self, images: Tensor, samples: list[DetDataSample]) -> dict[str, Tensor]:
        decoded, masks = self.decode(images, self._sizes(images, samples), all_layers=True)
        instances = [sample.gt_instances for sample in samples]
        targets = targets_of(instances, [sample.img_shape for sample in samples])
        if masks:
            targets = targets._replace(masks=_true_masks(instances, self._extent(decoded), images.device))
            if not (known := have_masks(instances)).all():
                targets = targets._replace(has_mask=upload(known, images.device))
        return self.criterion(
            decoded.logits, decoded.boxes, targets, masks, self.groups if self.training else 1
        )

    def detect(self, images: Tensor, sizes: Tensor) -> dict[str, Tensor]:
        """The likeliest pairs of a query and a class. Corners are fractions of the unpadded image.

        Masks are logits over the image and the padding that completes its last cells.
        """
        decoded, masks = self.decode(images, sizes, all_layers=False)
        logits, pairs = decoded.logits[0].flatten(1).topk(self.decoder.num_queries)
        queries = (pairs // self.num_classes)[..., None]
        boxes = cxcywh_to_xyxy(decoded.boxes[0].gather(1, queries.expand(-1, -1, 4)))
        found = dict(boxes=boxes, scores=logits.to(boxes.dtype).sigmoid(), labels=pairs % self.num_classes)
        return found | (dict(masks=_mask_logits(masks, queries)) if masks else {})

    def predict(
        self, images: Tensor, samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        found, results = self.detect(images, self._sizes(images, samples)), []
        for index, sample in enumerate(samples):
            x_scale, y_scale = sample.get("scale_factor", (1, 1)) if rescale else (1, 1)
            height, width = sample.img_shape[0] / y_scale, sample.img_shape[1] / x_scale
            corners = found["boxes"][index] * upload([width, height] * 2, images.device)
            result = InstanceData(
                bboxes=corners, scores=found["scores"][index], labels=found["labels"][index]
            )
            if "masks" in found:
                result.masks = full_masks(found["masks"][index], sample.img_shape, (x_scale, y_scale))
            results.append(result)
        return self.add_pred_to_datasample(samples, results)

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        images, limits = padded(images, self.data_preprocessor)
        found = self.detect(images, limits[:2].expand(images.shape[0], -1))
        return {"mask_logits" if name == "masks" else name: x for name, x in found.items()}

    @staticmethod
    def make_room(options: dict[str, Any], objects: int) -> None:
        """Edits the model's config so that it can find this many objects in an image."""
        options["num_queries"] = max(options.get("num_queries", 300), objects)

    @staticmethod
    def follow_transformers(options: dict[str, Any], stated: Mapping[str, Any]) -> None:
        """Edits the model's config to say what transformers' config.json does."""
        if stated.get("model_type") == "rf_detr" and options["backbone"]["type"] == "densevit.WindowedDINOv2":
            model, backbone = stated_options(stated)
            sizes = WindowedDINOv2.sizes(options["backbone"].get("arch", "small"))
            if all(getattr(sizes, key) == value for key, value in backbone["arch"].items()):
                del backbone["arch"]  # its name stays
            options.update(model)
            options["backbone"].update(backbone)

    def convert_weights(self, state: State) -> State:
        return first_groups(convert_rfdetr(state, self.num_classes), self.groups)

    def _sizes(self, images: Tensor, samples: list[DetDataSample] | None) -> Tensor:
        shapes = [sample.img_shape for sample in samples] if samples else [images.shape[2:]] * len(images)
        return upload([(shape[1], shape[0]) for shape in shapes], images.device, self.decoder.queries.dtype)

    def _extent(self, decoded: Decoded) -> tuple[int, int]:
        """The height and width in pixels that the projector's cells cover."""
        (_, rows, columns, _), stride = decoded.features.shape, self.decoder.projector.stride
        return rows * stride, columns * stride


def _paper_loss(masks: bool) -> HungarianLoss:
    weights: dict[str, Any] = dict(mask_weight=5.0, dice_weight=5.0) if masks else {}
    matcher = HungarianMatcher(class_weight=2.0, class_cost="focal", **weights)
    return HungarianLoss(matcher, class_loss="iou_aware", **weights)


def _true_masks(instances: Sequence[InstanceData], size: tuple[int, int], device: torch.device) -> Tensor:
    """(objects, height, width), each padded or cropped to `size`."""
    parts = [upload(objects.masks.to_ndarray(), device, torch.uint8) for objects in instances]
    return torch.cat([F.pad(x, (0, size[1] - x.shape[2], 0, size[0] - x.shape[1])) for x in parts])


def _mask_logits(masks: Masks, queries: Tensor | None = None) -> Tensor:
    """(batch, queries, height, width), of the last layer. `queries` is (batch, chosen, 1)."""
    assert masks.bias is not None
    embeddings, bias, pixels = masks.embeddings[-1], masks.bias[-1][..., None], masks.features[-1]
    if queries is not None:
        embeddings = embeddings.gather(1, queries.expand(-1, -1, embeddings.shape[2]))
        bias = bias.gather(1, queries)
    return (embeddings @ pixels.flatten(2) + bias).unflatten(2, pixels.shape[2:])


def full_masks(logits: Tensor, shape: Sequence[int], scale: Sequence[float]) -> Tensor:
    """Booleans for an image that `scale` (x, y) resized to `shape`. A few at a time are held as numbers."""
    size = [round(shape[axis] / scale[1 - axis]) for axis in (0, 1)]
    covered = [round(STRIDE * logits.shape[1 + axis] / scale[1 - axis]) for axis in (0, 1)]
    masks = logits.new_zeros((len(logits), *size), dtype=torch.bool)
    height, width = map(min, size, covered)
    step = max((2**20 if logits.is_cpu else 2**26) // (covered[0] * covered[1]), 1)
    for part, out in zip(logits.float().split(step), masks.split(step), strict=True):
        resized = F.interpolate(part[None], covered, mode="bilinear")[0]
        torch.gt(resized[:, :height, :width], 0, out=out[:, :height, :width])
    return masks
