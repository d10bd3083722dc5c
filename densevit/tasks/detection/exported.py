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

    def forward(
        self, inputs: Tensor, data_samples: list[DetDataSample], mode: str = "predict"
    ) -> list[DetDataSample]:
        for (height, width), group in groupby(enumerate(data_samples), lambda pair: pair[1].img_shape[:2]):
            places, samples = zip(*group, strict=True)
            # The graph pads for itself, since it clips boxes to the image.
            images = inputs[places[0] : places[-1] + 1, :, :height, :width]
            outputs = self.graph(images, self.data_preprocessor)
            for index, sample in enumerate(samples):
                sample.pred_instances = self._instances({k: v[index] for k, v in outputs.items()}, sample)
        return data_samples

    def _instances(self, outputs: dict[str, Tensor], sample: Any) -> InstanceData:
        kept = outputs["scores"] > self.least_score
        x_scale, y_scale = sample.get("scale_factor", (1, 1))
        extent = outputs["boxes"].new_tensor(
            [sample.img_shape[1] / x_scale, sample.img_shape[0] / y_scale] * 2
        )
        boxes = outputs["boxes"][kept] * extent
        found = InstanceData(bboxes=boxes, scores=outputs["scores"][kept], labels=outputs["labels"][kept])
        if "masks" in outputs:
            found.masks = paste_masks(
                outputs["masks"][kept], boxes, *sample.ori_shape[:2], self.mask_threshold
            )
        if "mask_logits" in outputs:
            found.masks = full_masks(outputs["mask_logits"][kept], sample.img_shape, (x_scale, y_scale))
        return found
