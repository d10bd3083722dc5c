"""Solves assignment problems on the host."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment


def assign(costs: np.ndarray, per_image: Sequence[int], groups: int = 1) -> np.ndarray:
    """Solves (objects, layers, queries) costs, giving (2, layers, pairs): the objects, and their queries.

    The queries are `groups` equal runs, each of which is matched to all objects.
    """
    objects, layers, queries = costs.shape
    size = queries // groups
    # scipy refuses NaN. Any matching will do for such outputs, as their gradients make the step be skipped.
    costs = np.where(np.isfinite(costs), costs, 0).reshape(objects, layers * groups, size)
    starts = np.cumsum([0, *per_image])
    solved = []
    for start, count in zip(starts, per_image, strict=False):
        problems = costs[start : start + count].swapaxes(0, 1)
        pairs = np.array([linear_sum_assignment(problem) for problem in problems])
        pairs = pairs.reshape(layers, groups, 2, min(count, size))
        pairs[:, :, 0] += start
        pairs[:, :, 1] += size * np.arange(groups)[:, None]
        solved.append(pairs.transpose(2, 0, 1, 3).reshape(2, layers, groups * min(count, size)))
    return np.ascontiguousarray(np.concatenate(solved, axis=2))
