"""Soft non-maximum suppression (Bodla et al., 2017), and the groups that plain suppression forms.

Each choice depends on the one before, so both run on the host, with one array step for each box kept.
"""

import numpy as np

METHODS = ("naive", "linear", "gaussian")


class _Sweep:
    """Boxes from left to right, so that all those which one box can touch lie in one slice.

    Batched suppression moves classes apart, and a step then reads only one class.
    """

    def __init__(self, boxes: np.ndarray, offset: int, reads_all: bool) -> None:
        self.order = boxes[:, 0].argsort(kind="stable")
        left, top, right, bottom = boxes[self.order].T
        self.edges = np.stack([-left, -top, right + offset, bottom + offset])
        self.areas = (right - left + offset) * (bottom - top + offset)
        reach = np.inf if reads_all else 0
        starts = np.fmax.accumulate(self.edges[2]).searchsorted(left - reach)
        stops = left.searchsorted(self.edges[2] + reach, side="right")
        self.near = list(map(slice, starts.tolist(), stops.tolist()))

    def overlaps(self, index: int) -> tuple[slice, np.ndarray]:
        near = self.near[index]
        edges = np.minimum(self.edges[:, near], self.edges[:, index, None])
        sides = np.maximum(edges[:2] + edges[2:], 0)
        inner = sides[0] * sides[1]
        return near, inner / np.maximum(self.areas[index] + self.areas[near] - inner, 1e-30)


def soft_nms(
    boxes: np.ndarray,
    scores: np.ndarray,
    method: str,
    threshold: float,
    sigma: float,
    min_score: float,
    offset: int = 0,
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the boxes kept, best first, and their lowered scores. The best box is always kept.

    With an `offset` of 1, the far corner names the last pixel inside a box. Among equal scores, another box
    may come first than in mmcv.
    """
    sweep = _Sweep(boxes, offset, reads_all=threshold <= 0)
    scores, pending = scores[sweep.order], np.ones(len(boxes), bool)
    kept: dict[int, float] = {}
    for _ in range(len(boxes)):
        best = int(scores.argmax())
        if kept and (scores[best] < min_score or not pending[best]):
            break
        kept[best], scores[best], pending[best] = scores[best], -np.inf, False
        near, iou = sweep.overlaps(best)
        if method == "gaussian":
            decay, lowered = np.exp(iou * iou / -sigma), pending[near]
        else:
            decay, lowered = 1 - iou if method == "linear" else 0, pending[near] & (iou >= threshold)
        np.multiply(scores[near], decay, out=scores[near], where=lowered)
    return sweep.order[list(kept)], np.array(list(kept.values()), scores.dtype)


def nms_groups(boxes: np.ndarray, scores: np.ndarray, threshold: float) -> list[list[int]]:
    """Each box that suppression keeps, followed by those that it removes. Both are by falling score."""
    sweep = _Sweep(boxes, 0, reads_all=threshold <= 0)
    ranking = (-scores).argsort(kind="stable")
    leaders = np.full(len(boxes), -1)
    groups: dict[int, list[int]] = {}
    for index, place in zip(ranking.tolist(), sweep.order.argsort()[ranking].tolist(), strict=True):
        if leaders[place] < 0:
            near, iou = sweep.overlaps(place)
            leaders[near][(leaders[near] < 0) & (iou >= threshold)] = index
            leaders[place] = index
        groups.setdefault(leaders[place], []).append(index)
    return list(groups.values())
