"""Masks as polygons, whose corners lie on the edges of pixels: one pixel at the origin spans 0 to 1."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy.spatial import KDTree

TOLERANCE = 1.0  # pixels, which is enough to turn a staircase into a line


def polygons_of(inside: np.ndarray, left: int = 0, top: int = 0) -> list[np.ndarray]:
    """[P, 2] corners as x, y for each connected part of a bool mask, largest first.

    Labelling formats know no holes, so a hole hangs on its part's outline by a seam of no width.
    """
    inside = np.ascontiguousarray(inside).view(np.uint8)
    x, y, width, height = cv2.boundingRect(inside) if inside.size else (0, 0, 0, 0)
    if not width:
        return []
    # OpenCV goes through the centres of the outermost pixels, which would make thin things vanish.
    doubled = inside[y : y + height, x : x + width].repeat(2, 0).repeat(2, 1)
    contours, links = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    parts: dict[int, list[np.ndarray]] = {}
    for index, parent in sorted(enumerate(links[0, :, 3].tolist()), key=lambda pair: pair[1] >= 0):
        parts.setdefault(index if parent < 0 else parent, []).append((contours[index][:, 0] + 1) // 2)
    ranked = sorted(parts.values(), key=_area, reverse=True)
    return [joined(_simplified(rings)) + np.array([left + x, top + y], np.int32) for rings in ranked]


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
    """An outline moves by no more than about a sixth of the thickness of its part, or of its hole."""

    def tolerance(some: Sequence[np.ndarray]) -> float:
        return min(TOLERANCE, _area(some) / sum(cv2.arcLength(ring, closed=True) for ring in some) / 3)

    most = tolerance(rings)
    return [cv2.approxPolyDP(ring, min(most, tolerance([ring])), closed=True)[:, 0] for ring in rings]
