"""An exported detector."""

from itertools import groupby
from typing import Any

from mmdet.structures import DetDataSample
from mmengine import Config
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch import Tensor

from densevit.configure.overrides import dicts_in
from densevit.configure.parts import class_counts
from densevit.models.build import model_class
from densevit.models.rfdetr.detector import full_masks
from densevit.ops.paste_masks import paste_masks
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.graph import Graph


class ExportedModel(BaseModel):
    """Drops what is below the config's `score_thr`, and puts boxes and masks in the original image."""

    outputs = ("boxes", "scores", "labels")
    settings = ("score_thr", "mask_thr_binary")

    def __init__(self, file: ExportedFile, config: Config, data_preprocessor: dict | None) -> None:
        super().__init__(data_preprocessor)
        self.graph, self.num_classes = Graph(file), class_counts(config)[0][2]
        stated = {
            key: value for part in dicts_in(config.model.get("test_cfg")) for key, value in part.items()
        }
        self.least_score, self.mask_threshold = stated.get("score_thr", 0), stated.get("mask_thr_binary", 0.5)
        self.masks_padding = hasattr(model_class(config, config.model), "masks_padding")

    def forward(
        self, inputs: Tensor, data_samples: list[DetDataSample], mode: str = "predict"
    ) -> list[DetDataSample]:
        """The graph gets each image unpadded, as it pads for itself and clips boxes to the image."""
        for size, group in groupby(enumerate(data_samples), lambda pair: tuple(pair[1].img_shape[:2])):
            places, samples = zip(*group, strict=True)
            images = inputs[places[0] : places[-1] + 1, :, : size[0], : size[1]]
            outputs = self.graph(images, self.data_preprocessor)
            for index, sample in enumerate(samples):
                own = {name: batch[index] for name, batch in outputs.items()}
                sample.pred_instances = self._instances(own, sample, size)
        return data_samples

    def _instances(self, outputs: dict[str, Tensor], sample: Any, size: tuple[int, ...]) -> InstanceData:
        scale, boxes = sample.get("scale_factor", (1, 1)), outputs["boxes"]
        boxes = boxes * boxes.new_tensor([size[1] / scale[0], size[0] / scale[1]] * 2)
        kept = outputs["scores"] > self.least_score
        found = InstanceData(
            bboxes=boxes[kept], scores=outputs["scores"][kept], labels=outputs["labels"][kept]
        )
        if "masks" in outputs:
            masks, (height, width) = outputs["masks"][kept], sample.ori_shape[:2]
            found.masks = paste_masks(masks, found.bboxes, height, width, self.mask_threshold)
        if "mask_logits" in outputs:
            found.masks = full_masks(outputs["mask_logits"][kept], sample.img_shape, scale)
        return found
