"""mmdet's Mask R-CNN, without its copy of every ground-truth mask."""

from mmdet.models import detectors
from torch import Tensor

from densevit.models.detection.rpn_head import RPNHead
from densevit.registry import MODELS


@MODELS.register_module()
class MaskRCNN(detectors.MaskRCNN):
    """mmdet deep-copies the data samples to clear their labels, which `densevit.RPNHead` does not need."""

    compiled_methods = ("pyramid",)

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
