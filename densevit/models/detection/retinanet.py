"""mmdet's RetinaNet, with a graph to export and a converter for detectron2's weights."""

from typing import Any

from mmdet.models import detectors
from torch import Tensor

from densevit.checkpoints.detectron2 import convert_detectron2
from densevit.checkpoints.reading import State
from densevit.layers.convolutions import adopt_convolutions
from densevit.models.detection import graphs
from densevit.registry import MODELS


@MODELS.register_module()
class RetinaNet(detectors.RetinaNet):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        adopt_convolutions(getattr(self, "neck", None), self.bbox_head)

    def convert_weights(self, state: State) -> State:
        return convert_detectron2(state, getattr(self.bbox_head.prior_generator, "scale_major", True))

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        images, limits = graphs.padded(images, self.data_preprocessor)
        maps = self.extract_feat(images)
        return graphs.dense_detections(self.bbox_head, maps, limits, self.test_cfg).outputs(limits)
