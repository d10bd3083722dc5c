"""Finds copies of a picture, and pictures that are nearly the same, from their thumbnails."""

import os
import re
from collections.abc import Iterator, Sequence

import cv2
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from densevit.data.cache import inspect_files
from densevit.data.images import preview
from densevit.errors import UserError

ALIKE = 0.65  # the difference between two thumbnails, over their detail, up to which they show one scene
_COPY = 6  # grey levels by which saving a picture again changes its thumbnail
_MOST_LEVELS = 14
_NEIGHBOURS = 8
_CHUNK = 4096
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# The blocks of a 4x4 grid that turning and mirroring exchange: corners, edges and centre.
_ORBITS = ([0, 3, 12, 15], [1, 2, 4, 7, 8, 11, 13, 14], [5, 6, 9, 10])
_CHANGE = (
    r"(aug(mented|mentation)?|[hv]?flip(ped)?(_?(h|v|lr|ud))?|mirror(ed)?|rot(ated?|ation)?|blur(red)?"
    r"|nois[ey]|bright(ness|er)?|detail|zoom(ed)?|shear(ed)?|copy|orig(inal)?)"
)
_AUGMENTED = re.compile(rf"^({_CHANGE}\d*[-_ ])+|([-_ ]+{_CHANGE}[-_ ]?\d*)+$", re.IGNORECASE)


def origin_of(image: str) -> str:
    """What the names of a photo and its augmented copies share, as Roboflow and scripts write them."""
    folder, _, name = image.rpartition("/")
    stem = name.partition(".rf.")[0] if ".rf." in name else name.rpartition(".")[0]
    return f"{folder}/{_AUGMENTED.sub('', stem) or stem}"


def as_thumbnails(pixels: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(pixels), np.uint8).reshape(-1, 16, 16)


def _turns(pictures: np.ndarray) -> Iterator[np.ndarray]:
    for mirrored in (pictures, pictures[..., ::-1]):
        yield from (np.rot90(mirrored, turn, (-2, -1)) for turn in range(4))


def _outline(thumbnails: np.ndarray) -> np.ndarray:
    """Sixteen numbers that turning and mirroring keep, and that differ no more than the thumbnails do."""
    blocks = thumbnails.reshape(-1, 4, 4, 4, 4).mean((2, 4), np.float32).reshape(-1, 16)
    return np.hstack([np.sort(blocks[:, orbit]) for orbit in _ORBITS])


def _near(one: np.ndarray, other: np.ndarray, levels: float) -> np.ndarray:
    """Rows of an index into `one` and one into `other`, for the few nearest that may be within `levels`."""
    distances, found = KDTree(_outline(other)).query(_outline(one), _NEIGHBOURS, 2, 2, 3 * 4 * levels)
    rows, columns = np.nonzero(distances <= 4 * levels)
    return np.column_stack([rows, found[rows, columns]])


def _unshifted(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The difference that is left once a slight pan of the camera, along each axis, is taken out."""
    change = first - second
    for slope in np.gradient((first + second) / 2, axis=(1, 2)):
        shift = (change * slope).sum((1, 2)) / (np.square(slope).sum((1, 2)) + 1)
        change = change - shift.clip(-0.5, 0.5)[:, None, None] * slope
    return change


def _detail(pictures: np.ndarray) -> np.ndarray:
    """The usual step between neighbours. Strong edges count little, as all images of a set may share them."""
    return np.mean([np.abs(np.diff(pictures, axis=axis)).mean((1, 2)) for axis in (1, 2)], 0)


def _differences(one: np.ndarray, other: np.ndarray, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's root mean square difference when best turned or shifted, and its lesser detail."""
    found = np.empty((2, len(pairs)), np.float32)
    for start in range(0, len(pairs), _CHUNK):
        rows = slice(start, start + _CHUNK)
        first, second = one[pairs[rows, 0]].astype(np.float32), other[pairs[rows, 1]].astype(np.float32)
        changes = [_unshifted(first, second), *(first - turned for turned in _turns(second))]
        found[0, rows] = np.min([np.square(change).mean((1, 2)) for change in changes], 0) ** 0.5
        found[1, rows] = np.minimum(_detail(first), _detail(second))
    return found[0], found[1]


def groupings(images: Sequence[str], thumbnails: np.ndarray) -> Iterator[np.ndarray]:
    """A number for each image, shared by those that belong together: loosely, then ever more strictly."""
    count = len(images)
    firsts: dict[object, int] = {}
    copies, named = (
        np.array([(index, firsts.setdefault(key, index)) for index, key in enumerate(keys)])
        for keys in (map(np.ndarray.tobytes, thumbnails), map(origin_of, images))
    )
    following = np.column_stack([np.arange(1, count), np.arange(count - 1)])  # frames, by their names
    pairs = np.vstack([_near(thumbnails, thumbnails, _MOST_LEVELS), following])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    difference, detail = _differences(thumbnails, thumbnails, pairs)
    alike = [pairs[difference <= np.minimum(ALIKE * detail, _MOST_LEVELS) / scale] for scale in (1, 2, 4)]
    for links in (*([copies, named, each] for each in alike), [copies, named], [copies]):
        edges = np.vstack(links)
        yield connected_components(coo_array((np.ones(len(edges)), edges.T), (count, count)), False)[1]


def find_copies(
    root: str, images: Sequence[str], thumbnails: np.ndarray, others: Sequence[str], theirs: np.ndarray
) -> dict[str, str]:
    """Those of `images` that are among `others`, perhaps saved again, resized or turned, and which."""
    if not images or not others:
        return {}
    origins = {
        origin_of(image).rpartition("/")[2]: index for index, image in enumerate(others) if _is_derived(image)
    }
    named = [
        (index, origins[origin])
        for index, image in enumerate(images if origins else ())
        if (origin := origin_of(image).rpartition("/")[2]) in origins
    ]
    pairs = np.array(named, int).reshape(-1, 2)
    difference, detail = _differences(thumbnails, theirs, pairs)
    found = {images[one]: others[other] for one, other in pairs[difference <= ALIKE / 2 * detail]}
    pairs = _near(thumbnails, theirs, _COPY / 2)
    pairs = pairs[_differences(thumbnails, theirs, pairs)[0] <= _COPY]
    # A fixed camera gives equal thumbnails of different things, so a closer look decides.
    suspects = sorted({images[one] for one in pairs[:, 0]} | {others[other] for other in pairs[:, 1]})
    paths = [os.path.join(root, image) for image in suspects]
    closer = dict(zip(suspects, inspect_files("look-alikes", root, paths, _look_closer), strict=True))
    for one, other in pairs:
        if images[one] not in found and _are_equal(closer[images[one]], closer[others[other]]):
            found[images[one]] = others[other]
    return found


def _is_derived(image: str) -> bool:
    return origin_of(image).rpartition("/")[2] != image.rpartition("/")[2].rpartition(".")[0]


def _look_closer(path: str) -> tuple[int, bytes]:
    pixels = preview(path, 384)
    side = max(8, min(pixels.shape[:2]) // 4)  # averaging hides what compression does
    return side, cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA).tobytes()


def _are_equal(*looks: tuple[int, bytes] | UserError) -> bool:
    pictures = [np.frombuffer(x[1], np.uint8).reshape(x[0], x[0], 3) for x in looks if isinstance(x, tuple)]
    if len(pictures) < 2:
        return False
    side = min(map(len, pictures))
    one, other = (cv2.resize(each, (side, side), interpolation=cv2.INTER_AREA) for each in pictures)
    for turned in _turns(other.transpose(2, 0, 1)):
        turned = turned.transpose(1, 2, 0)
        # JPEG keeps brightness far better than colour. Most pairs already differ on a coarse grid.
        for step in (4, 1):
            change = np.subtract(one[::step, ::step], turned[::step, ::step], dtype=np.float32)
            if abs(change @ _LUMA).max() > 10:
                break
        else:
            if abs(change).mean() <= 3:
                return True
    return False
