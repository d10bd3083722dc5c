"""Masks as polygons, whose corners lie on the edges of pixels: one pixel at the origin spans 0 to 1."""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise

import cv2
import numpy as np
from scipy.spatial import KDTree

TOLERANCE = 1.0  # pixels, which is enough to turn a staircase into a line


def polygons_of(inside: np.ndarray, left: int = 0, top: int = 0) -> list[np.ndarray]:
    """[P, 2] corners as x, y for each connected part of a bool mask, largest first.

    Labelling formats know no holes, so a hole hangs on its part's outline by a seam of no width.
    """
    shift = np.array([left, top], np.int32)
    return [joined(_simplified(rings)) + shift for rings in _parts(inside, cv2.CHAIN_APPROX_SIMPLE)]


def regions_of(labels: np.ndarray, present: Iterable[int]) -> dict[int, list[np.ndarray]]:
    """`polygons_of` for each label of a map. A border is simplified once for both sides, so leaves no gap."""
    padded = np.pad(labels.astype(np.int32), 1, constant_values=-1)
    upright, level = padded[:, 1:] != padded[:, :-1], padded[1:] != padded[:-1]
    is_junction = upright[1:].view(np.uint8) + upright[:-1] + level[:, 1:] + level[:, :-1] > 2
    is_junction[np.ix_([0, -1], [0, -1])] = True
    parts = {label: _parts(labels == label, cv2.CHAIN_APPROX_NONE) for label in present}
    borders, finest = {}, dict[bytes, float]()
    for rings in chain(*parts.values()):
        for ring, tolerance in zip(rings, _tolerances(rings), strict=True):
            borders[id(ring)] = _borders(ring, is_junction)
            for key in (min(each.tobytes(), each[::-1].tobytes()) for each in borders[id(ring)]):
                finest[key] = min(tolerance, finest.get(key, tolerance))

    def simplified(border: np.ndarray) -> np.ndarray:
        """Without its last corner, with which the next begins."""
        key = min(border.tobytes(), border[::-1].tobytes())
        line = cv2.approxPolyDP(np.frombuffer(key, np.int32).reshape(-1, 2), finest[key], closed=False)[:, 0]
        return (line if key == border.tobytes() else line[::-1])[:-1]

    return {
        label: [joined([np.vstack([*map(simplified, borders[id(ring)])]) for ring in rings]) for rings in own]
        for label, own in parts.items()
    }


def _borders(ring: np.ndarray, is_junction: np.ndarray) -> list[np.ndarray]:
    """A ring in stretches that each have one neighbour, whose own ring is cut at the same corners."""
    ring = ring[(ring != np.roll(ring, 1, 0)).any(1)]
    cuts = np.flatnonzero(is_junction[ring[:, 1], ring[:, 0]]).tolist() or [np.lexsort(ring.T)[0]]
    twice, borders = np.vstack([ring, ring, ring[:1]]), []
    for start, end in pairwise([*cuts, cuts[0] + len(ring)]):
        middle = [(start + end) // 2] if (twice[start] == twice[end]).all() else []
        borders += [twice[first : last + 1] for first, last in pairwise([start, *middle, end])]
    return borders


def _parts(inside: np.ndarray, method: int) -> list[list[np.ndarray]]:
    """The exact outline and holes of each connected part, largest first."""
    inside = np.ascontiguousarray(inside).view(np.uint8)
    x, y, width, height = cv2.boundingRect(inside) if inside.size else (0, 0, 0, 0)
    if not width:
        return []
    # OpenCV goes through the centres of the outermost pixels, which would make thin things vanish.
    doubled = inside[y : y + height, x : x + width].repeat(2, 0).repeat(2, 1)
    contours, links = cv2.findContours(doubled, cv2.RETR_CCOMP, method)
    parts: dict[int, list[np.ndarray]] = {}
    for index, parent in sorted(enumerate(links[0, :, 3].tolist()), key=lambda pair: pair[1] >= 0):
        ring = (contours[index][:, 0] + 1) // 2 + np.array([x, y], np.int32)
        parts.setdefault(index if parent < 0 else parent, []).append(ring)
    return sorted(parts.values(), key=_area, reverse=True)


def joined(rings: Sequence[np.ndarray]) -> np.ndarray:
    """One outline. It leaves the first ring at the corner nearest to each other one, and comes back."""
    first, *others = rings
    if not others:
        return first
    tree, detours = KDTree(first), []
    for ring in others:
        distances, corners = tree.query(ring)
        start = distances.argmin()
        detours.append((corners[start], np.vstack([ring[start:], ring[: start + 1], first[corners[start]]])))
    places = np.concatenate([np.full(len(detour), corner + 1) for corner, detour in detours])
    return np.insert(first, places, np.vstack([detour for _, detour in detours]), axis=0)


def _area(rings: Sequence[np.ndarray]) -> float:
    return abs(sum(cv2.contourArea(ring, oriented=True) for ring in rings))  # holes run the other way


def _simplified(rings: Sequence[np.ndarray]) -> list[np.ndarray]:
    pairs = zip(rings, _tolerances(rings), strict=True)
    return [cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0] for ring, tolerance in pairs]


def _tolerances(rings: Sequence[np.ndarray]) -> list[float]:
    """An outline moves by no more than about a sixth of the thickness of its part, or of its hole."""

    def tolerance(some: Sequence[np.ndarray]) -> float:
        return min(TOLERANCE, _area(some) / sum(cv2.arcLength(ring, closed=True) for ring in some) / 3)

    most = tolerance(rings)
    return [min(most, tolerance([ring])) for ring in rings]
