"""The relative log amplitude of each unit's features along the diagonal of their spectrum."""

from collections.abc import Iterable, Mapping

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from densevit.analysis import plotting
from densevit.analysis.common import NotApplicable, Result
from densevit.analysis.features import Meter


def fourier(model: nn.Module, batches: Iterable[Tensor]) -> Result:
    """Each unit's `amplitudes`, at `frequencies` in units of pi, and the last of them, its `level`."""
    return Fourier().observe(model, batches)


class Fourier(Meter):
    def measure(self, maps: Tensor) -> Tensor:
        batch, channels, side, width = maps.shape
        if side != width:
            raise NotApplicable(f"The spectrum's diagonal needs square maps, not {side}x{width} ones.")
        # The diagonal of a 2-D spectrum is the 1-D spectrum of the sums along y + x = constant (mod side).
        sums = maps.new_zeros(batch, 2 * side, channels)
        for y, row in enumerate(maps.permute(2, 0, 3, 1)):
            sums[:, y : y + side] += row
        diagonal = torch.fft.rfft(sums[:, :side] + sums[:, side:], dim=1)[:, : (side + 1) // 2]
        amplitudes = (diagonal.abs() + 1e-6).log().mean(2)
        return amplitudes - amplitudes[:, :1]

    def result(self, units: list[Result]) -> Result:
        rows = []
        for unit, amplitudes in zip(units, self.means(), strict=True):
            frequencies = [2 * n / unit["size"][0] for n in range(len(amplitudes))]
            level = amplitudes[-1] if len(amplitudes) > 1 else None  # else there is only frequency zero
            rows.append(dict(unit, frequencies=frequencies, amplitudes=amplitudes, level=level))
        return dict(units=rows)


def draw(results: Mapping[str, Result]) -> Figure:
    figure, (levels, spectra) = plotting.panels(results, rows=2, share_y=True)
    for result, above, below in zip(results.values(), levels, spectra, strict=True):
        plotting.by_depth(above, result["units"], "level", "high-frequency level")
        for unit in result["units"]:
            colour = plotting.DEPTHS.to_rgba(unit["depth"])
            below.plot(unit["frequencies"], unit["amplitudes"], color=colour, linewidth=1)
        below.set(xlabel="frequency / π", ylabel="relative log amplitude", xlim=(0, 1))
    figure.colorbar(plotting.DEPTHS, ax=spectra[-1], label="normalised depth")
    return figure
