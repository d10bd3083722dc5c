"""RF-DETR after its backbone: the projector, proposals, and a decoder with deformable cross-attention.

Boxes are (cx, cy, w, h) as fractions of the unpadded image.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.linear import Linear
from densevit.models.detr.deformable import DeformableAttention
from densevit.models.detr.transformer import EncoderLayer
from densevit.models.rfdetr.heads import Heads, Proposals, moved
from densevit.models.rfdetr.projector import Projector

ANCHOR_SIZE, BORDER = 0.05, 0.01  # a cell's box; cells this near to the image's edge propose nothing


class Decoded(NamedTuple):
    """The first three are (layers, batch, groups * queries, ...). Among all layers, proposals come first."""

    logits: Tensor
    boxes: Tensor
    states: Tensor
    features: Tensor  # (batch, rows, columns, width), from the projector


class DecoderLayer(EncoderLayer):
    """Self-attention within each group of queries, attention to points in a query's box, and an MLP."""

    def __init__(self, width: int, heads: int, hidden: int, cross_heads: int, points: int) -> None:
        super().__init__(width, heads, hidden, dropout=0.0, pre_norm=False)
        self.cross = DeformableAttention(width, cross_heads, 1, points)
        self.cross_norm = nn.LayerNorm(width)

    def forward(  # type: ignore[override]
        self, x: Tensor, positions: Tensor, boxes: Tensor, features: Tensor, padding: Tensor, groups: int
    ) -> Tensor:
        apart = (part.unflatten(1, (groups, -1)).flatten(0, 1) for part in (x, positions))
        x = self.self_attend(*apart).view_as(x)
        image = (features.flatten(1, 2), [(features.shape[1], features.shape[2])], padding)
        x = self.add(x, self.cross_norm, lambda x: self.cross(x + positions, boxes[:, :, None], *image))
        return self.add(x, self.ffn_norm, self.ffn)


class Decoder(nn.Module):
    """Every layer refines the same reference boxes, which are the proposals' moved by a learned amount.

    The groups after the first are Group DETR's (arXiv 2207.13085): they give each object more matches in
    training, and prediction leaves them out.
    """

    # The choice of cells lies between the two, so that a trial can give compiled and eager code the same one.
    compiled_methods = ("propose", "refine")
    query_tables = ("queries", "shifts")

    def __init__(
        self,
        projector: Projector,
        layers: Sequence[DecoderLayer],
        width: int,
        num_classes: int,
        num_queries: int,
        groups: int,
    ) -> None:
        super().__init__()
        self.num_queries = num_queries
        self.projector = projector
        self.proposals = nn.ModuleList(
            Proposals(count, width, num_classes) for count in (1, groups - 1) if count
        )
        self.queries = nn.Parameter(torch.randn(groups, num_queries, width))
        self.shifts = nn.Parameter(torch.zeros(groups, num_queries, 4))
        first, last = Linear(2 * width, width), Linear(width, width)
        for layer in (first, last):
            nn.init.xavier_uniform_(layer.weight)
        self.positions = nn.Sequential(first, nn.ReLU(), last)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.LayerNorm(width)
        self.heads = Heads(width, num_classes)

    def forward(self, maps: Sequence[Tensor], cells: Tensor, all_layers: bool) -> Decoded:
        """`cells` is (batch, 2): the width and height of each unpadded image, in cells of the projector."""
        features, scores = self.propose(maps, cells)
        # With fewer cells than queries, the best are taken several times.
        count = scores.shape[2]
        ranked = scores.repeat(1, 1, (self.num_queries + count - 1) // count).topk(self.num_queries)
        return Decoded(*self.refine(features, ranked.indices, cells, all_layers), features)

    def propose(self, maps: Sequence[Tensor], cells: Tensor) -> tuple[Tensor, Tensor]:
        """The projector's features, and each group's score for each cell, (batch, groups, cells)."""
        features = self.projector(maps).to(self.queries.dtype)
        scores = torch.cat([stage.scores(features.flatten(1, 2)) for stage in self._stages()], 2)
        centres = (_corners(features) + 0.5) / cells[:, None]
        usable = ((centres > BORDER) & (centres < 1 - BORDER)).all(2, keepdim=True)
        return features, scores.masked_fill(~usable, -math.inf).transpose(1, 2)

    def refine(
        self, features: Tensor, chosen: Tensor, cells: Tensor, all_layers: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The logits, boxes and states of the queries, from their cells' (batch, groups, queries) indices."""
        (batch, groups, _), width, corners = chosen.shape, features.shape[3], _corners(features)
        chosen = chosen.transpose(1, 2) % corners.shape[0]
        memory = features.flatten(1, 2).gather(1, chosen.flatten(1)[..., None].expand(-1, -1, width))
        anchors = F.pad((corners[chosen] + 0.5) / cells[:, None, None], (0, 2), value=ANCHOR_SIZE)
        stages = self._stages()
        memory = memory.unflatten(1, (self.num_queries, -1))
        inputs = (x.split([stage.groups for stage in stages], 2) for x in (memory, anchors))
        found = [stage(*own) for stage, *own in zip(stages, *inputs, strict=True)]
        proposed = [
            torch.cat([x.transpose(1, 2) for x in parts], 1).flatten(1, 2)
            for parts in zip(*found, strict=True)
        ]

        padding = (corners >= cells[:, None]).any(2)
        references = moved(proposed[2].detach(), self.shifts[:groups].flatten(0, 1))
        on_map = references * (cells / (corners[-1] + 1)).repeat(1, 2)[:, None]
        positions = self.positions(_sines(on_map, width // 2))
        state, states = self.queries[:groups].flatten(0, 1).expand(batch, -1, -1).contiguous(), []
        for layer in self.layers:
            states.append(state := layer(state, positions, on_map, features, padding, groups))

        normed = self.norm(torch.stack(states if all_layers else states[-1:]))
        outputs = [normed, *self.heads(normed, references)]
        if all_layers:
            outputs = [torch.cat([first[None], rest]) for first, rest in zip(proposed, outputs, strict=True)]
        return outputs[1], outputs[2], outputs[0]

    def _stages(self) -> list[Any]:
        return [*self.proposals][: None if self.training else 1]


def _corners(features: Tensor) -> Tensor:
    """The column and row of each cell, (cells, 2)."""
    _, rows, columns, _ = features.shape
    x, y = (torch.arange(count, device=features.device).to(features.dtype) for count in (columns, rows))
    return torch.stack([x.expand(rows, -1), y[:, None].expand(-1, columns)], 2).flatten(0, 1)


def _sines(boxes: Tensor, each: int) -> Tensor:
    """`each` alternating sines and cosines for cy, then for cx, w and h."""
    periods = 10000 ** (torch.arange(each // 2, device=boxes.device).to(boxes.dtype) * (2 / each))
    x, y, w, h = boxes.unbind(-1)
    angles = torch.stack([y, x, w, h], -1)[..., None] * (2 * math.pi / periods)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(2)
