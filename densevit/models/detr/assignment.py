"""Solves assignment problems on the host."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from scipy.optimize import linear_sum_assignment

# Sinkhorn's iterations: how many temperatures, by what each is lower, and how many steps at each.
STAGES, COOLING, STEPS = 6, 4.0, 30
OVERSHOOT = 0.85  # the share of each step that is added to it, which saves most of the steps


def assign(costs: np.ndarray, per_image: Sequence[int], groups: int = 1) -> np.ndarray:
    """Solves (objects, layers, queries) costs, giving (2, layers, pairs): the objects, and their queries.

    The queries are `groups` equal runs, each of which is matched to all objects.
    """
    _, layers, queries = costs.shape
    size = queries // groups
    # scipy would refuse. Any matching will do, as the step is to be skipped.
    if not np.isfinite(costs).all():
        costs = np.nan_to_num(costs, posinf=0, neginf=0)
    # For each layer: image after image, and in each group after group.
    order = [
        (start, end, group)
        for start, end in pairwise(accumulate(per_image, initial=0))
        for group in range(groups)
    ]
    solved = [
        cheapest(costs[start:end, layer, group * size : (group + 1) * size])
        for layer in range(layers)
        for start, end, group in order
    ]
    pairs = np.concatenate([part for side in zip(*solved, strict=True) for part in side]).reshape(
        2, layers, -1
    )
    offsets = np.array([[start for start, _, _ in order], [group * size for _, _, group in order]])
    return pairs + offsets.repeat([min(end - start, size) for start, end, _ in order], axis=1)[:, None]


def cheapest(costs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the cheapest assignment.

    Untrained queries are all alike, so that every object wants the same few. scipy then moves most earlier
    matches for each new one, and takes cubic time. Charging each column about its price at the optimum sends
    the rows straight to their places. In a square problem that leaves the optimum where it was.
    """
    few, many = sorted(costs.shape)
    if few**2 < 150 * many or many > 5 * few:  # where the prices would cost more than they save
        return linear_sum_assignment(costs)
    if len(costs) > few:
        return cheapest(np.ascontiguousarray(costs.T))[::-1]
    if len(np.unique(costs.argmin(1))) > few / 3:
        return linear_sum_assignment(costs)
    square = np.tile(_prices(costs).astype(np.float64), (many, 1))
    square[:few] += costs
    rows, columns = linear_sum_assignment(square)
    return rows[:few], columns[:few]


@np.errstate(all="ignore")
def _prices(costs: np.ndarray) -> np.ndarray:
    """For each column, roughly the charge at which no more than one row wants it."""
    costs = costs - costs.min(1, keepdims=True)
    prices, temperature, kernel = np.zeros_like(costs[0]), costs.mean() / 2, np.empty_like(costs)
    for _ in range(STAGES):
        np.add(costs, prices, out=kernel)
        kernel -= kernel.min(1, keepdims=True)
        kernel /= -temperature
        np.exp(kernel.clip(min=-40, out=kernel), out=kernel)  # smaller numbers are slow to multiply
        rows, columns = 1 / kernel.sum(1), np.ones_like(prices)
        free = np.exp((prices / temperature).clip(max=20))  # the factor at which a column's price is zero
        for _ in range(STEPS):
            columns = np.minimum(_rescaled(columns, rows @ kernel), free)
            rows = _rescaled(rows, kernel @ columns)
        if not np.isfinite(change := np.log(columns)).all():
            break
        prices = prices - temperature * change
        prices[prices < temperature / 100] = 0  # scipy is quick to settle exact ties
        temperature /= COOLING
    return prices


def _rescaled(factors: np.ndarray, sums: np.ndarray) -> np.ndarray:
    """The factors that bring each sum to one, and a little past it."""
    return (factors * sums).clip(0.5, 2) ** -OVERSHOOT / sums
