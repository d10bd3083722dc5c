"""Semantic segmentation, on mmseg."""

from itertools import repeat
from typing import Any, ClassVar

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement, PixelData
from torch import Tensor
from torch.nn import functional as F

from densevit.ops.resized_argmax import resized_logits
from densevit.tasks.base import Recipe, Size, Task
from densevit.tasks.drawing import Overlay
from densevit.tasks.results import Naming
from densevit.tasks.segmentation.extents import region_widths, slide
from densevit.tasks.segmentation.fast_steps import with_fast_steps
from densevit.tasks.segmentation.label_map import (
    Segmentation,
    check_probabilities,
    compare_maps,
    paint_truth,
    segment_in_windows,
)
from densevit.tasks.segmentation.mask_data import check_masks, use_masks
from densevit.tasks.segmentation.mending import mend_segmentor


class SegmentationTask(Task):
    name = "segmentation"
    # AdamW as in the Swin and MPViT papers
    recipe = Recipe(20_000, 100, (4, 8, 16), adamw=(6e-5, 0.01), detail=(5, 24))
    metric = "mIoU"
    scores: ClassVar = {"mIoU": "mIoU"}
    find_data = staticmethod(use_masks)
    extents = staticmethod(region_widths)
    set_tiles = staticmethod(slide)
    check = staticmethod(check_masks)
    mend = staticmethod(mend_segmentor)
    train_loader = staticmethod(with_fast_steps)
    compare = staticmethod(compare_maps)
    in_windows = staticmethod(segment_in_windows)

    def varying_sizes(self, training: bool) -> bool:
        return not training

    def predicts_classes(self, model: dict[str, Any]) -> bool:
        return not str(model.get("type")).endswith("DepthEstimator")

    def whole_batch_norm(self, config: Config) -> bool:
        return True

    def usual_size(self, config: Config) -> Size:
        height, width = config.model.get("data_preprocessor", {}).get("size") or (512, 512)
        return height, width

    def random_labels(self, random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
        from mmseg.structures import SegDataSample

        grid = torch.from_numpy(random.integers(classes, size=(1, 1, 8, 8))).float()
        grid[..., 0, :4] = 255
        return SegDataSample(gt_sem_seg=PixelData(data=F.interpolate(grid, size)[0].long()))

    def draw_labels(self, overlay: Overlay, sample: Any, zoom: float, naming: Naming) -> None:
        if "data" in sample.get("gt_sem_seg", ()):
            labels = sample.gt_sem_seg.data[0].clamp(max=len(naming.classes))
            paint_truth(overlay, labels.numpy().astype(np.uint16), naming)

    def predict(
        self, model: Any, inputs: Tensor, samples: list[Any], naming: Naming, probabilities: bool = False
    ) -> list[Segmentation]:
        from densevit.models.segmentation.segmentor import EncoderDecoder
        from densevit.models.segmentation.sliding_windows import Windows, label_maps

        for sample in samples if probabilities else ():
            check_probabilities(len(naming.classes), *sample.ori_shape[:2])
        if isinstance(model, EncoderDecoder) and model.out_channels > 1:
            samples = model.predict(inputs, samples)
            maps = [sample.pred_sem_seg.data[0] for sample in samples]
            enlarged = (sample.seg_logits.data for sample in samples)
        else:  # mmseg's own `predict` would enlarge every class's logits to the image's size
            metas = [sample.metainfo for sample in samples]
            deciding = logits = model.inference(inputs, metas).float()
            if logits.shape[1] == 1:
                threshold = torch.full_like(logits, model.decode_head.threshold).logit()
                deciding, logits = (torch.cat([first, logits], 1) for first in (threshold, 0 * logits))
            size = logits.shape[2:]
            whole = Windows(size, size, size, model.align_corners)
            maps = label_maps([deciding], whole, metas)
            enlarged = (resized_logits(x, *whole.matrices(x, m)) for x, m in zip(logits, metas, strict=True))
        dtype = torch.uint8 if len(naming.classes) <= 256 else torch.uint16
        chances = map(_probabilities, enlarged) if probabilities else repeat(None)
        return [
            Segmentation(naming.classes, naming.palette, labels.to(dtype).cpu().numpy(), next(chances))
            for labels in maps
        ]


def _probabilities(logits: Tensor) -> np.ndarray:
    """Overwrites the logits, which may take gigabytes."""
    for rows in (logits := logits.float()).split(64, dim=1):
        rows.copy_(rows.softmax(0))
    return logits.cpu().numpy()


TASK = SegmentationTask()
