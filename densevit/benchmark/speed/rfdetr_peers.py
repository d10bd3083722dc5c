"""transformers' RF-DETR and the `rfdetr` package's, each behind mmdet's preprocessor and data samples.

Both get random weights, and download nothing.
"""

from importlib.util import find_spec
from typing import Any

import torch
from mmdet.models import DetDataPreprocessor
from mmengine import Config
from mmengine.model import BaseModel
from torch import Tensor

from densevit.models.detr.samples import targets_of
from densevit.ops.upload import upload


class Peer(BaseModel):
    """`network` has the weights. The modes give what those of `densevit.RFDETR` do."""

    network: Any

    def __init__(self, config: Config) -> None:
        options = {key: value for key, value in config.model.data_preprocessor.items() if key != "type"}
        # As an image processor would, it takes RGB. Ours is left to swap the channels.
        super().__init__(DetDataPreprocessor(**options | dict(bgr_to_rgb=False)))
        self.masks = bool(config.model.get("mask_head"))

    def targets(self, samples: list[Any], labels: str) -> list[dict[str, Tensor]]:
        instances = [sample.gt_instances for sample in samples]
        joined = targets_of(instances, [sample.img_shape for sample in samples])
        boxes = joined.boxes.split(joined.per_image)
        found = [{labels: one.labels, "boxes": each} for one, each in zip(instances, boxes, strict=True)]
        for target, objects in zip(found, instances if self.masks else (), strict=False):
            target["masks"] = upload(objects.masks.to_ndarray(), joined.boxes.device, torch.bool)
        return found


class Transformers(Peer):
    def __init__(self, config: Config) -> None:
        import transformers

        super().__init__(config)
        model, backbone = config.model, config.model.backbone
        inner = transformers.RfDetrDinov2Config(
            hidden_size=384,
            num_attention_heads=6,
            patch_size=backbone.patch,
            image_size=backbone.image_size,
            num_windows=backbone.windows,
            out_indices=backbone.stage_ends,
        )
        stated = transformers.RfDetrConfig(
            backbone_config=inner,
            decoder_layers=model.decoder_layers,
            num_queries=model.num_queries,
            group_detr=model.groups,
            num_labels=model.num_classes,
            decoder_n_points=2,
            dropout=0.0,
            layer_norm_eps=1e-6,
        )
        name = "RfDetrForInstanceSegmentation" if self.masks else "RfDetrForObjectDetection"
        self.network = getattr(transformers, name)(stated)
        self.processor = transformers.RfDetrImageProcessor()

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        if mode == "loss":
            return dict(loss=self.network(inputs, labels=self.targets(data_samples, "class_labels")).loss)
        found = self.network(inputs)
        if mode == "tensor":
            return found.logits, found.pred_boxes, *([found.pred_masks] if self.masks else [])
        options: dict[str, Any] = dict(threshold=0, target_sizes=[each.ori_shape for each in data_samples])
        if self.masks:
            return self.processor.post_process_instance_segmentation(
                found, return_binary_maps=True, **options
            )
        return self.processor.post_process_object_detection(found, **options)


class Package(Peer):
    def __init__(self, config: Config) -> None:
        from rfdetr import config as settings
        from rfdetr import models

        super().__init__(config)
        model, backbone = config.model, config.model.backbone
        # With a name for its weights it leaves them to a later step, and does not fetch DINOv2's.
        stated = settings.RFDETRSmallConfig(device="cpu").model_copy(
            update=dict(
                patch_size=backbone.patch,
                resolution=backbone.image_size,
                positional_encoding_size=backbone.image_size // backbone.patch,
                num_windows=backbone.windows,
                dec_layers=model.decoder_layers,
                num_queries=model.num_queries,
                num_select=model.num_queries,
                group_detr=model.groups,
                num_classes=model.num_classes - 1,  # it adds one
                segmentation_head=self.masks,
            )
        )
        training = (settings.SegmentationTrainConfig if self.masks else settings.TrainConfig)(dataset_dir=".")
        self.network = models.build_model_from_config(stated, training)
        self.criterion, self.detections = models.build_criterion_from_config(stated, training)

    def forward(self, inputs: Tensor, data_samples: Any = None, mode: str = "tensor") -> Any:
        found = self.network(inputs)
        if mode == "loss":
            terms = self.criterion(found, self.targets(data_samples, "labels"))
            return dict(loss=sum(terms[name] * weight for name, weight in self.criterion.weight_dict.items()))
        if mode == "tensor":
            return found["pred_logits"], found["pred_boxes"], *([found["pred_masks"]] if self.masks else [])
        return self.detections(found, upload([each.ori_shape for each in data_samples], inputs.device))


def installed_peers(config: Config) -> dict[str, Peer]:
    kinds: dict[str, type[Peer]] = {"transformers": Transformers, "rfdetr": Package}
    return {library: kind(config) for library, kind in kinds.items() if find_spec(library)}
