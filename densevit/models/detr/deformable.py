"""The deformable attention layer (Zhu et al., 2021, section 4.1 and appendix A.4)."""

import math

import torch
from torch import Tensor, nn

from densevit.layers.linear import Linear
from densevit.ops.deformable_attention import Shapes, deformable_attention, level_sizes


class DeformableAttention(nn.Module):
    """Each head of a query reads a few points near the query's reference, in every level of a pyramid."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.num_heads, self.num_levels, self.num_points = heads, levels, points
        self.sampling_offsets = Linear(width, heads * levels * points * 2)
        self.attention_weights = Linear(width, heads * levels * points)
        self.value_proj = Linear(width, width)
        self.output_proj = Linear(width, width)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        nn.init.xavier_uniform_(self.value_proj.weight)
        nn.init.xavier_uniform_(self.output_proj.weight)
        # Each head starts with its own direction, and its points one cell apart along it.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        steps = torch.stack([angles.cos(), angles.sin()], dim=1)
        steps = steps / steps.abs().amax(1, keepdim=True)
        offsets = steps[:, None, None] * torch.arange(1, points + 1)[:, None].expand(levels, -1, -1)
        self.sampling_offsets.bias.detach().copy_(offsets.flatten())

    def forward(
        self, query: Tensor, references: Tensor, memory: Tensor, shapes: Shapes, padding: Tensor | None = None
    ) -> Tensor:
        """(batch, queries, width) from `memory`, which is (batch, cells, width), one level after another.

        Args:
            references: (batch, queries, levels or 1, 2 or 4): points or (cx, cy, w, h) boxes, as fractions of
                the maps. Offsets count in cells from a point, and in parts of a box from its centre.
            padding: (batch, cells), true outside the image.
        """
        value = self.value_proj(memory)
        if padding is not None:
            value = value.masked_fill(padding[..., None], 0)
        leading, sizes = query.shape[:2], (self.num_heads, self.num_levels, self.num_points)
        value = value.reshape(*value.shape[:2], self.num_heads, -1)
        # In bfloat16, a location on a map of 200 cells would move in steps of most of a cell.
        dtype = torch.promote_types(value.dtype, torch.float32)
        offsets = self.sampling_offsets(query).to(dtype).reshape(*leading, *sizes, 2)
        references = references.to(dtype)[:, :, None, :, None]
        if references.shape[-1] == 2:
            unit = 1 / level_sizes(shapes, query.device).to(dtype)[:, None]
        else:
            unit = references[..., 2:] * (0.5 / self.num_points)
        # Spelled out for each point, so that the arithmetic runs along a long axis, not one of length 2.
        centres, unit = (
            x.expand(*x.shape[:-3], *sizes[1:], 2).contiguous() for x in (references[..., :2], unit)
        )
        weights = self.attention_weights(query).reshape(*leading, self.num_heads, -1).softmax(3, dtype=dtype)
        locations, weights = torch.addcmul(centres, offsets, unit), weights.reshape(*leading, *sizes)
        return self.output_proj(deformable_attention(value, shapes, locations, weights))
