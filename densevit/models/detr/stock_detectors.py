"""mmdet's Deformable DETR and DINO, with their arguments and weights, on our attention.

Sizes stay on the host, so that only the matching waits for the device.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmdet.models import detectors, layers
from mmdet.structures import DetDataSample
from torch import Tensor

from densevit.models.detr.boxes import cxcywh_to_xyxy
from densevit.models.detr.positions import padding_mask
from densevit.models.detr.samples import targets_of, unpadded_sizes
from densevit.models.detr.stock_layers import ExactLinear, use_our_layers
from densevit.ops.deformable_attention import Shapes
from densevit.ops.roi_align import flatten_levels
from densevit.ops.upload import upload
from densevit.registry import MODELS


@MODELS.register_module()
class DeformableDETR(detectors.DeformableDETR):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        if not self.as_two_stage:
            self.reference_points_fc.__class__ = ExactLinear
        for part in (self.encoder, self.decoder):
            use_our_layers(part)

    def pre_transformer(self, maps: Sequence[Tensor], samples: list[DetDataSample]) -> tuple[dict, dict]:
        shapes, padded = [tuple(level.shape[2:]) for level in maps], samples[0].batch_input_shape
        sizes = unpadded_sizes(samples, padded, maps[0].device)
        if sizes is None:
            padding, ratios = None, maps[0].new_ones(len(samples), len(maps), 2, dtype=torch.float32)
            positions = [self.positional_encoding(None, level[:1]) for level in maps]
        else:
            masks = [padding_mask(sizes, padded, shape) for shape in shapes]
            padding = torch.cat([mask.flatten(1) for mask in masks], dim=1)
            ratios = torch.stack([self.get_valid_ratio(mask) for mask in masks], dim=1)
            positions = [self.positional_encoding(mask) for mask in masks]
        positions = [x + level[:, None, None] for x, level in zip(positions, self.level_embed, strict=False)]
        pyramid = dict(spatial_shapes=shapes, level_start_index=None, valid_ratios=ratios)
        encoder = dict(feat=flatten_levels(maps), feat_mask=padding, feat_pos=flatten_levels(positions))
        return encoder | pyramid, dict(memory_mask=padding) | pyramid

    def gen_encoder_output_proposals(self, memory: Tensor, padding: Tensor | None, shapes: Shapes) -> Any:
        if padding is None:  # mmdet would upload each level's size
            padding = memory.new_zeros(memory.shape[:2], dtype=torch.bool)
        proposals = super().gen_encoder_output_proposals(memory, padding, shapes)
        if memory.shape[1] >= self.num_queries:
            return proposals
        copies = math.ceil(self.num_queries / memory.shape[1])  # mmdet would fail on so small an image
        return tuple(x.repeat(1, copies, 1) for x in proposals)


@MODELS.register_module()
class DINO(DeformableDETR, detectors.DINO):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.dn_query_generator.__class__ = DenoisingQueries


class DenoisingQueries(layers.CdnQueryGenerator):
    """Noisy copies of the true objects (Zhang et al., 2022, section 3.3), from mmdet's random numbers.

    Each group has a slot for every object of the fullest image, then as many for copies too far off.
    """

    def __call__(self, samples: list[DetDataSample]) -> tuple[Tensor, Tensor, Tensor | None, dict[str, int]]:
        """The queries, their boxes before the sigmoid, the pairs that may not attend, and their counts."""
        targets = targets_of([s.gt_instances for s in samples], [s.img_shape for s in samples])
        most, device = max(targets.per_image), targets.labels.device
        groups = self.get_num_groups(most)
        noisy = 2 * groups * most

        flipped = torch.rand(2 * groups * len(targets.labels)) < self.label_noise_scale / 2
        wrong = torch.full(flipped.shape, -1)
        wrong[flipped] = torch.randint(self.num_classes, (int(flipped.sum()),))
        wrong = upload(wrong, device)
        content = self.label_embedding(wrong.where(wrong >= 0, targets.labels.repeat(2 * groups)))
        boxes = self.generate_dn_bbox_query(cxcywh_to_xyxy(targets.boxes), groups)

        slots = np.concatenate([image * noisy + np.arange(n) for image, n in enumerate(targets.per_image)])
        index = upload((most * np.arange(2 * groups)[:, None] + slots).ravel(), device)
        content, boxes = (
            x.new_zeros(len(samples) * noisy, x.shape[1])
            .index_copy(0, index, x)
            .unflatten(0, (len(samples), noisy))
            for x in (content, boxes)
        )
        group = (torch.arange(noisy + self.num_matching_queries, device=device) // max(2 * most, 1)).clamp(
            max=groups
        )
        hidden = (group[:, None] != group) & (group < groups) if noisy else None
        return content, boxes, hidden, dict(num_denoising_queries=noisy, num_denoising_groups=groups)
