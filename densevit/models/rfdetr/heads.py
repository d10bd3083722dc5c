"""RF-DETR's class and box heads, and the proposals that a set of them picks from the image's cells."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from densevit.layers.linear import Linear
from densevit.layers.paths import PathLinear, PathNorm
from densevit.ops.casting import autocast_input

PRIOR = 0.01  # every class's probability before training


def moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Shifts (cx, cy, w, h) boxes by a share of their size, and scales them. It keeps their precision."""
    (centre, size), (shift, growth) = boxes.chunk(2, -1), deltas.to(boxes.dtype).chunk(2, -1)
    return torch.cat([centre + shift * size, size * growth.exp()], -1)


class Heads(nn.Module):
    """Gives each query a logit for each class, and a box relative to its reference box."""

    def __init__(
        self, width: int, num_classes: int, linear: Callable[[int, int], nn.Linear] = Linear
    ) -> None:
        super().__init__()
        self.classes = linear(width, num_classes)
        self.boxes = nn.ModuleList(linear(width, outputs) for outputs in (width, width, 4))
        nn.init.constant_(self.classes.bias, math.log(PRIOR / (1 - PRIOR)))
        for parameter in self.boxes[-1].parameters():
            nn.init.zeros_(parameter)

    def forward(self, states: Tensor, references: Tensor) -> tuple[Tensor, Tensor]:
        states, (first, second, last) = autocast_input(states), self.boxes
        return self.classes(states), moved(references, last(second(first(states).relu()).relu()))


class Proposals(nn.Module):
    """The first stage, for several groups of queries at once. Each has its own weights."""

    def __init__(self, groups: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.groups = groups
        self.linear = PathLinear(groups, width, width)
        self.norm = PathNorm(groups, width, 1e-5)
        self.heads = Heads(width, num_classes, partial(PathLinear, groups))
        for weight in self.linear.weight.chunk(groups):
            nn.init.xavier_uniform_(weight.detach())

    @torch.no_grad()
    def scores(self, memory: Tensor) -> Tensor:
        """From (batch, cells, width) to each cell's highest logit, (batch, cells, groups)."""
        every = autocast_input(memory.detach())[:, :, None].expand(-1, -1, self.groups, -1)
        return self.heads.classes(self.norm(self.linear(every))).amax(3)

    def forward(self, memory: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The states, logits and boxes of the chosen cells. All are (batch, queries, groups, ...).

        Only these have a gradient, so they are computed anew, and `scores` keeps nothing of the rest.
        """
        states = self.norm(self.linear(memory))
        return states, *self.heads(states, anchors)
