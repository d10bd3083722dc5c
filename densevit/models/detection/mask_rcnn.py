"""mmdet's Mask R-CNN, without its copy of every ground-truth mask."""

from typing import Any

from mmdet.models import detectors
from torch import Tensor

from densevit.checkpoints.detectron2 import convert_detectron2
from densevit.errors import UserError
from densevit.layers.convolutions import adopt_convolutions
from densevit.models.detection import graphs
from densevit.models.detection.mask_head import FCNMaskHead
from densevit.models.detection.roi_head import StandardRoIHead
from densevit.models.detection.rpn_head import RPNHead
from densevit.registry import MODELS


@MODELS.register_module()
class MaskRCNN(detectors.MaskRCNN):
    """mmdet deep-copies the data samples to clear their labels, which `densevit.RPNHead` does not need."""

    compiled_methods = ("pyramid",)
    convert_weights = staticmethod(convert_detectron2)

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        adopt_convolutions(getattr(self, "neck", None), getattr(self, "rpn_head", None))

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.pyramid(self.backbone(batch_inputs))

    def pyramid(self, maps: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """A method of its own, so that a stock neck is compiled too."""
        return self.neck(maps) if self.with_neck else maps

    def loss(self, batch_inputs: Tensor, batch_data_samples: list) -> dict[str, Tensor]:
        if not (self.with_rpn and isinstance(self.rpn_head, RPNHead)):
            return super().loss(batch_inputs, batch_data_samples)
        maps = self.extract_feat(batch_inputs)
        proposal_cfg = self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)
        losses, proposals = self.rpn_head.loss_and_predict(maps, batch_data_samples, proposal_cfg)
        return losses | self.roi_head.loss(maps, proposals, batch_data_samples)

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        """`masks` are the probabilities on a grid over each box."""
        head, cfg = self.roi_head, self.test_cfg
        usual = isinstance(head, StandardRoIHead) and head.has_standard_box_head()
        if not (usual and isinstance(self.rpn_head, RPNHead) and isinstance(head.mask_head, FCNMaskHead)):
            raise UserError("A Mask R-CNN exports only with its usual heads. Add --backbone-only.")
        images, limits = graphs.padded(images, self.data_preprocessor)
        maps = self.extract_feat(images)
        proposals = graphs.proposals(self.rpn_head, maps, limits, cfg.rpn)
        features = graphs.pooled(head.bbox_roi_extractor, maps, proposals.boxes)
        found = graphs.refined_detections(head.bbox_head, features, proposals, limits, cfg.rcnn)
        features = graphs.pooled(head.mask_roi_extractor, maps, found.boxes)
        masks = head.mask_head.logits_for(features, found.labels.flatten())[:, 0].sigmoid()
        return found.outputs(limits, masks.unflatten(0, found.labels.shape))
