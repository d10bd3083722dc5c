"""The variance of each unit's features over positions."""

from collections.abc import Iterable, Mapping

from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import Result
from densevit.analysis.features import Meter


def variance(model: nn.Module, batches: Iterable[Tensor]) -> Result:
    """Each unit's unbiased `variance`, averaged over images and channels. NaN on a 1x1 map."""
    return Variance().observe(model, batches)


class Variance(Meter):
    def measure(self, maps: Tensor) -> Tensor:
        # Several times as fast as torch.var on channels-last maps.
        squares = (maps - maps.mean((2, 3), keepdim=True)).square_()
        return squares.sum((2, 3)).mean(1) / (maps.shape[2] * maps.shape[3] - 1)

    def result(self, units: list[Result]) -> Result:
        return dict(units=[dict(unit, variance=mean) for unit, mean in zip(units, self.means(), strict=True)])


def draw(results: Mapping[str, Result]) -> Figure:
    figure, (row,) = plotting.panels(results)
    for result, axes in zip(results.values(), row, strict=True):
        plotting.by_depth(axes, result["units"], "variance", "feature-map variance")
        if any(unit["variance"] > 0 for unit in result["units"]):
            axes.set_yscale("log")
    return figure
