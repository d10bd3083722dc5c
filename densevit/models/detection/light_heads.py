"""The light detector's heads: a box and class scores for every cell, and a mask inside any box."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.layers.detail_decoder import STRIDES, Unpatch, conv_block
from densevit.layers.linear import Linear

STRIDE, MASK_STRIDE = STRIDES[1:3]
MASK_SIDE, MASK_WIDTH = 28, 32
_FIRST_REACH, _MOST_GROWTH = 4 * STRIDE, 5  # a box's sides start this far from its cell, and reach e^5 of it
_FIRST_LOGIT = -4.0  # nearly all cells are background


class Cells(NamedTuple):
    """Each is [batch, cells, ...], and all but the features are in float32."""

    logits: Tensor
    boxes: Tensor  # corners
    centres: Tensor  # [cells, 2]
    features: Tensor


class CellHead(nn.Module):
    """One level without anchors, as in FCOS (arXiv 1904.01355). Attention has seen all of a large object."""

    compiled_methods = ("forward",)

    def __init__(self, token_width: int, width: int, classes: int) -> None:
        super().__init__()
        self.tower = conv_block(width, width)
        # Rare classes are learnt in far fewer steps when tokens have a say of their own.
        self.token_classes = Unpatch(token_width, classes, STRIDES[0] // STRIDE)
        self.classes, self.sides = nn.Linear(width, classes), nn.Linear(width, 4)
        for layer, bias in ((self.classes, _FIRST_LOGIT), (self.sides, 0.0)):
            nn.init.normal_(layer.weight, std=0.01)
            nn.init.constant_(layer.bias, bias)

    def forward(self, tokens: Tensor, level: Tensor) -> Cells:
        features = (level + self.tower(level)).flatten(2).transpose(1, 2)
        down, across = (torch.arange(side, device=level.device) for side in level.shape[2:])
        centres = (
            torch.stack(torch.meshgrid(down, across, indexing="ij")[::-1], 2).flatten(0, 1) + 0.5
        ) * STRIDE
        with torch.autocast(level.device.type, enabled=False):  # bf16 would round positions, and tie scores
            exact = features.to(self.classes.weight.dtype)
            logits, reach = (
                self.classes(exact),
                self.sides(exact).clamp(max=_MOST_GROWTH).exp() * _FIRST_REACH,
            )
        logits = logits + self.token_classes(tokens).flatten(2).transpose(1, 2)
        boxes = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], dim=2)
        return Cells(logits, boxes, centres, features)


class BoxMaskHead(nn.Module):
    """Samples a fine level inside each box. The box's cell scales and shifts that, to pick its own object."""

    compiled_methods = ("forward",)

    def __init__(self, cell_width: int, level_width: int) -> None:
        super().__init__()
        self.pixels = nn.Conv2d(level_width, MASK_WIDTH, 1)
        self.film = Linear(cell_width, 2 * MASK_WIDTH)
        self.positions = nn.Parameter(torch.zeros(MASK_WIDTH, MASK_SIDE, MASK_SIDE))
        self.out = nn.Sequential(
            nn.ReLU(), nn.Conv2d(MASK_WIDTH, MASK_WIDTH, 3, padding=1), nn.ReLU(), nn.Conv2d(MASK_WIDTH, 1, 1)
        )

    def forward(self, level: Tensor, features: Tensor, boxes: Tensor) -> Tensor:
        """Logits [batch, N, 28, 28], for the `features` of N cells and their boxes."""
        x, y = points_in(boxes)
        x, y = (2 * at / (MASK_STRIDE * side) - 1 for at, side in ((x, level.shape[3]), (y, level.shape[2])))
        grid = torch.stack([x + torch.zeros_like(y), y + torch.zeros_like(x)], dim=4).flatten(1, 2)
        inside = F.grid_sample(self.pixels(level).to(grid.dtype), grid, align_corners=False)
        inside = inside.transpose(1, 2).reshape(-1, MASK_SIDE, MASK_WIDTH, MASK_SIDE).transpose(1, 2)
        gain, shift = self.film(features).flatten(0, 1)[:, :, None, None].chunk(2, dim=1)
        logits = self.out(inside * (1 + gain) + shift + self.positions)
        return logits.to(grid.dtype).reshape(-1, boxes.shape[1], MASK_SIDE, MASK_SIDE)


def points_in(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """The centres of a mask's pixels in boxes [..., 4]: x as [..., 1, 28], and y as [..., 28, 1]."""
    shares = (torch.arange(MASK_SIDE, device=boxes.device) + 0.5) / MASK_SIDE
    left, top, right, bottom = boxes[..., None, None].unbind(-3)
    return left + shares * (right - left), top + shares[:, None] * (bottom - top)
