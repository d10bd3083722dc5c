"""The range in which an image's values lie, apart from fill values and hot pixels."""

import math

import numpy as np

from densevit.data.decoding import Raster

_FILLS = (-32768, -32767, -9999, 32767, 65535)  # what stands for "no data", often without a tag that says so
_HUGE = 1e30  # so do the ends of floating point
_TAIL = 0.001  # the share of pixels at each end that may be hot or dead
_MARGIN = 0.25  # how far the range follows the tails, as a share of its width
_FAR = 4  # in widths of the rest: a value that lies alone out there is a fill
_FEW = 16


def sample_of(raster: Raster, bands: int, pixels: int) -> list[np.ndarray]:
    """For each of the first `bands`, its real values on a grid of about this many pixels."""
    step = math.isqrt(raster.values[..., 0].size // pixels) + 1
    grid = raster.values[::step, ::step]
    if raster.alpha and bands < grid.shape[2]:
        grid = grid[grid[..., -1] > 0]
    columns = grid.reshape(-1, grid.shape[-1]).T[:bands].astype(np.float64)
    nodata = np.nan if raster.nodata is None else raster.nodata  # the tag's text may be rounded
    real = (np.abs(columns) < _HUGE) & ~np.isclose(columns, nodata, rtol=1e-7, atol=0)
    return [column[kept] for column, kept in zip(columns, real, strict=True)]


def usual_range(sample: np.ndarray) -> tuple[float, float, int]:
    """The two ends, and how many different values lie from one to the other."""
    values, counts = np.unique(sample, return_counts=True)
    if len(values) > _FEW:
        inner_low, inner_high = np.quantile(values, [0.1, 0.9])
        distance = np.maximum(inner_low - values, values - inner_high) / (inner_high - inner_low)
        is_fill = distance > _FAR
        is_fill[2:-2] = False
        is_fill |= np.isin(values, _FILLS) & (distance > 0.5)
        values, counts = values[~is_fill], counts[~is_fill]
    if not len(values):
        return 0.0, 0.0, 0
    low, high = values[np.searchsorted(counts.cumsum() / counts.sum(), [_TAIL, 1 - _TAIL])]
    margin = _MARGIN * (high - low) or math.inf  # a flat ground with a few spots on it
    kept = values[(low - margin <= values) & (values <= high + margin)]
    return float(kept[0]), float(kept[-1]), len(kept)


def shared_if_alike(ranges: np.ndarray) -> np.ndarray:
    """(2, bands) to (2, 1) for three bands on one scale, which keeps their colours."""
    joint = np.array([[ranges[0].min()], [ranges[1].max()]])
    is_alike = ranges.shape[1] == 3 and np.ptp(ranges, axis=0).min() >= np.ptp(joint) / 4
    return joint if is_alike else ranges
