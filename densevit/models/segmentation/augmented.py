"""Test-time augmentation."""

import torch
from mmengine.structures import PixelData
from mmseg.models import segmentors
from mmseg.utils import SampleList

from densevit.registry import MODELS


@MODELS.register_module()
class SegTTAModel(segmentors.SegTTAModel):
    """With one output channel, `seg_logits` hold probabilities. mmseg's second sigmoid marks every pixel."""

    def merge_preds(self, data_samples_list: list[SampleList]) -> SampleList:
        merged = super().merge_preds(data_samples_list)
        if self.module.out_channels == 1:
            for sample, views in zip(merged, data_samples_list, strict=True):
                mean = torch.stack([view.seg_logits.data for view in views]).mean(0)
                sample.pred_sem_seg = PixelData(data=(mean > self.module.decode_head.threshold).to(mean))
        return merged
