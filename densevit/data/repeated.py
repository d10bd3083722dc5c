"""Repeated augmentation (arXiv 1901.09335)."""

from collections.abc import Iterator
from typing import Any

import torch
from mmengine.dataset import DefaultSampler

from densevit.registry import DATA_SAMPLERS


@DATA_SAMPLERS.register_module()
class RepeatedSampler(DefaultSampler):
    """Draws each image `repeats` times in a row. An epoch keeps its length, and so sees fewer images."""

    def __init__(self, repeats: int = 3, **options: Any) -> None:
        super().__init__(**options)
        self.repeats = repeats

    def __iter__(self) -> Iterator[int]:
        generator, count = torch.Generator().manual_seed(self.seed + self.epoch), len(self.dataset)
        order = torch.randperm(count, generator=generator) if self.shuffle else torch.arange(count)
        places = torch.arange(self.rank, self.total_size, self.world_size)
        return iter(order[places // self.repeats % count].tolist())
