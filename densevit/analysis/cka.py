"""Mini-batch centred kernel alignment between units (Nguyen et al., arXiv 2010.15327)."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import NotApplicable, Result
from densevit.analysis.features import FeatureExtractor, Meter

SMALLEST_BATCH = 4


def cka(model: nn.Module, batches: Iterable[Tensor], other: nn.Module | None = None) -> Result:
    """The `matrix` of the model's `units` against the `columns`: its own units, or those of `other`.

    Batches of fewer than four images are left out.
    """
    if other is None:
        return CKA().observe(model, batches)
    first, second = FeatureExtractor(model), FeatureExtractor(other)
    meter = CKA(reference := CKA())
    for images in batches:
        first.feed(images, [reference])
        second.feed(images, [meter])
    return meter.result(second.described(), first.described())


def hsic(k: Tensor, m: Tensor) -> Tensor:
    """The unbiased estimate for every pair of n x n Gram matrices with zero diagonals, from two stacks."""
    n = k.shape[-1]
    traces = k.flatten(1) @ m.flatten(1).T
    totals = torch.outer(k.sum((1, 2)), m.sum((1, 2)))
    products = k.sum(2) @ m.sum(2).T
    return (traces + totals / ((n - 1) * (n - 2)) - 2 * products / (n - 2)) / (n * (n - 3))


class CKA(Meter):
    """Sums HSIC over batches, and divides only at the end.

    It compares its units with each other, and with those of a `reference`: another model's meter, which takes
    each batch just before.
    """

    def __init__(self, reference: Self | None = None) -> None:
        super().__init__()
        self.reference = reference
        self.within: Any = 0
        self.between: Any = 0

    def measure(self, maps: Tensor) -> Tensor:
        # An offset changes nothing but the digits that are lost.
        rows = (maps - maps.mean(0)).permute(0, 2, 3, 1).flatten(1)
        return (rows @ rows.T).double().fill_diagonal_(0)

    def add(self, values: Sequence[Tensor]) -> None:
        self.latest: Tensor = torch.stack(list(values))
        if self.latest.shape[-1] >= SMALLEST_BATCH:
            self.within += hsic(self.latest, self.latest)
            if self.reference:
                self.between += hsic(self.reference.latest, self.latest)

    def result(self, units: list[Result], rows: list[Result] | None = None) -> Result:
        """Given `rows`, the reference's units, it is the comparison with those."""
        if not isinstance(self.within, Tensor):
            raise NotApplicable(f"CKA needs a batch of at least {SMALLEST_BATCH} images.")
        other, sums = (self.reference, self.between) if rows and self.reference else (self, self.within)
        matrix = sums / torch.outer(other.within.diagonal(), self.within.diagonal()).sqrt()
        return dict(units=rows or units, columns=units, matrix=matrix.tolist())


def draw(results: Mapping[str, Result]) -> Figure:
    """A result may hold, as `against`, the same between the first model and its own."""
    compared = any("against" in result for result in results.values())
    figure, rows = plotting.panels(results, rows=1 + compared)
    for column, result in enumerate(results.values()):
        plotting.matrix(rows[0][column], result["matrix"], "CKA", "unit", "unit", limits=(0, 1))
        if against := result.get("against"):
            label = "unit of the first model"
            plotting.matrix(rows[1][column], against["matrix"], "CKA", "unit", label, limits=(0, 1))
        elif compared:
            rows[1][column].set_axis_off()
    return figure
