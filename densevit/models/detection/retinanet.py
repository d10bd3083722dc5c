"""mmdet's RetinaNet, with a graph to export."""

from mmdet.models import detectors
from torch import Tensor

from densevit.models.detection import graphs
from densevit.registry import MODELS


@MODELS.register_module()
class RetinaNet(detectors.RetinaNet):
    def exported(self, images: Tensor) -> dict[str, Tensor]:
        images, limits = graphs.padded(images, self.data_preprocessor)
        maps = self.extract_feat(images)
        return graphs.dense_detections(self.bbox_head, maps, limits, self.test_cfg).outputs(limits)
