"""Our matching, loss and attention in mmdet's Mask2Former head."""

from typing import Any

import torch
from mmdet.models import dense_heads
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor
from torch.nn import functional as F

from densevit.models.detr.loss import Terms
from densevit.models.detr.masks import Masks
from densevit.models.detr.matcher import Targets
from densevit.models.detr.stock_layers import use_our_layers
from densevit.models.detr.stock_settings import criterion_of, require
from densevit.registry import MODELS


@MODELS.register_module()
class Mask2FormerHead(dense_heads.Mask2FormerHead):
    """mmdet's head, with its arguments, weights and predictions. Training builds only the matched masks.

    It draws its random points in another order, so a seed gives other points than in mmdet.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        *classes, no_object = self.class_weight
        require(self, set(classes) <= {1}, "loss_cls to have a class_weight of 1 for all but no-object")
        self.criterion = criterion_of(self, no_object)
        self.gives_factors = False
        use_our_layers(self.pixel_decoder, compiled=False)  # which keeps its maps' sizes on the device
        use_our_layers(self.transformer_decoder)

    def loss(self, x: tuple[Tensor, ...], samples: list[DetDataSample]) -> Terms:
        self.gives_factors = True
        try:
            return super().loss(x, samples)
        finally:
            self.gives_factors = False

    def _forward_head(
        self, state: Tensor, features: Tensor, size: tuple[int, int]
    ) -> tuple[Tensor, Any, Tensor]:
        """A layer's logits, its masks or their factors, and the next map's cells that each query skips."""
        state = self.transformer_decoder.post_norm(state)
        embeddings = self.mask_embed(state)
        with torch.no_grad():  # resizing is linear, so it may come before the product
            coarse = embeddings @ F.interpolate(features, size, mode="bilinear").flatten(2)
        masks: Any = (embeddings, features)
        if not self.gives_factors:
            masks = torch.einsum("bqc,bchw->bqhw", *masks)
        return self.cls_embed(state), masks, coarse[:, None] < 0

    def loss_by_feat(
        self,
        logits: list[Tensor],
        factors: list[tuple[Tensor, Tensor]],
        instances: list[InstanceData],
        metas: Any,
    ) -> Terms:
        labels = [truth.labels for truth in instances]
        targets = Targets.of(labels, [logits[0].new_zeros(len(of_image), 4) for of_image in labels])
        targets = targets._replace(masks=torch.cat([truth.masks.bool() for truth in instances]))
        embeddings, features = zip(*factors, strict=True)
        sampling = dict(oversampling=self.oversample_ratio, uncertain_share=self.importance_sample_ratio)
        masks = Masks(torch.stack(embeddings), features, self.num_points, **sampling)
        count = sum(max(pairs, 1) for pairs in targets.pairs(self.num_queries))  # as mmdet's sampler counts
        return self.criterion(torch.stack(logits), None, targets, masks, count=count)
