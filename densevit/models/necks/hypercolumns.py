"""Stands in for the dilated stages of a backbone, by hypercolumns (arXiv 1411.5752)."""

from collections.abc import Sequence

import torch
from mmengine.model import BaseModule
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError
from densevit.registry import MODELS


@MODELS.register_module()
class Hypercolumns(BaseModule):
    """Gives deep features at a fine stride, by enlarging maps and concatenating them. It has no weights.

    Args:
        groups: For each output, the indices of the maps that it joins, at the size of the first.
            `[[0], [1], [1, 2], [1, 2, 3]]` turns strides 4, 8, 16 and 32 into 4, 8, 8 and 8.
    """

    def __init__(self, groups: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.groups = [list(group) for group in groups]

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not all(group and 0 <= min(group) <= max(group) < len(maps) for group in self.groups):
            raise UserError(
                f"The backbone gives {len(maps)} maps, and Hypercolumns has groups={self.groups}. "
                f"Give each group indices from 0 to {len(maps) - 1}, or change the backbone's out_indices."
            )
        return tuple(_joined(*(maps[index] for index in group)) for group in self.groups)


def _joined(first: Tensor, *deeper: Tensor) -> Tensor:
    enlarged = [F.interpolate(x, first.shape[2:], mode="bilinear").to(first.dtype) for x in deeper]
    return torch.cat([first, *enlarged], 1) if deeper else first
