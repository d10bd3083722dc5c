"""What a model's images hold, and how their values become the 256 levels that its pipeline works on.

A config without an `image_kind` takes pictures: 8 bits as they are, and of 16 bits the upper 8.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from densevit.data.decoding import MAX_BANDS, Raster, opaque
from densevit.data.value_range import sample_of, usual_range
from densevit.errors import UserError

_AT_ONCE = 2**20  # values, so that their copy in floating point stays small
_FEWEST_LEVELS = 16


class Profile(NamedTuple):
    """Enough of an image to tell whether it is of a kind. The last three are by band, and for over 8 bits."""

    bands: int = 3
    dtype: str = "uint8"
    alpha: bool = False  # one more band, which may be transparency
    shown: int = 3
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    distinct: tuple[int, ...] = ()  # how many different values a sample has from `low` to `high`

    def __str__(self) -> str:
        return _described(self.bands, self.dtype)


PICTURE = Profile()


def profile_of(raster: Raster, with_range: bool = True) -> Profile:
    values = raster.values
    profile = Profile(values.shape[2] - raster.alpha, values.dtype.name, bool(raster.alpha), raster.shown)
    if values.dtype == np.uint8 or not with_range:
        return profile
    low, high, distinct = zip(*map(usual_range, sample_of(raster, profile.bands, 2**13)), strict=True)
    return profile._replace(low=low, high=high, distinct=distinct)


@dataclass(frozen=True)
class ImageKind:
    """`low` becomes level 0 and `high` level 256, clipped. Each is one number, or one for each band.

    `blanks` is the share of images that may rightly come out blank, such as dark frames.
    """

    bands: int = 3
    dtype: str = "uint8"
    low: float | Sequence[float] = 0
    high: float | Sequence[float] = 256
    blanks: float = 0

    @classmethod
    def of(cls, options: Mapping[str, Any] | None) -> "ImageKind | None":
        """From a config's `image_kind`."""
        if options is None:
            return None
        try:
            kind = cls(**options)
            low, high = kind.bounds
            is_sound = (
                np.dtype(kind.dtype).kind in "iuf" and np.isfinite(high - low).all() and kind.blanks >= 0
            )
            if is_sound and (low < high).all() and (kind.dtype == "uint8" or "high" in options):
                return kind
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"image_kind={options} is not usable. Write dict(bands=3, dtype='uint16', low=0, high=4096), "
            f"with up to {MAX_BANDS} bands, and for low and high one number each, or one for each band."
        )

    def __str__(self) -> str:
        return _described(self.bands, self.dtype)

    @property
    def channels(self) -> int:
        """Those that the model is given. One band is repeated, as a grey picture's is."""
        return 3 if self.bands == 1 else self.bands

    @property
    def bounds(self) -> np.ndarray:
        """(2, bands)."""
        if not 1 <= self.bands <= MAX_BANDS:
            raise ValueError(self.bands)
        return np.stack([np.broadcast_to(side, self.bands) for side in (self.low, self.high)]).astype(float)


def mismatch(kind: ImageKind | None, image: Profile) -> str | None:
    """How an image's bands or type differ from the kind's, if they do."""
    if kind is None:
        fits = image.shown and image.dtype in ("uint8", "uint16")
    else:
        has_bands = kind.bands in (image.bands, image.bands + image.alpha)
        fits = has_bands and _family(kind.dtype) == _family(image.dtype)
    if fits:
        return None
    paged = " as pages" * (kind is None and image.bands == 3 and not image.shown)
    return f"has {image}{paged}, and the model takes {kind or 'ordinary pictures'}"


def flatness(kind: ImageKind | None, image: Profile) -> str | None:
    """How the picture would be lost in the kind's levels, if it would. A blank image has none to lose."""
    if not image.distinct:
        return None
    own, most = np.array([image.low, image.high]), max(image.distinct)
    if kind is None:
        levels = np.ptp(own[:, : image.shown], axis=0).max() / 256
        is_widened = not (own % 257).any() and most <= levels + 1  # from 8 bits, so nothing is cut
        is_lost = 0 < levels < _FEWEST_LEVELS and not is_widened
        expected = "0 to 65535"
    else:
        low, high = kind.bounds[:, : image.bands]
        bottom, top = 256 * (own - low) / (high - low)
        # A dark frame of whole numbers has few different values. One on a smaller scale has many.
        is_dark = top.max() < (2 if image.dtype.startswith("float") else _FEWEST_LEVELS + 1) and most > 256
        is_outside = ((top < 0) | (bottom > 256)).all() and most > _FEWEST_LEVELS
        is_bright = (top > 8 * 256).all() and (bottom + top > 0).all() and most > 256
        is_lost, expected = is_dark or is_outside or is_bright, f"{low.min():g} to {high.max():g}"
    if not is_lost:
        return None
    return f"has values from {own.min():g} to {own.max():g}, and the model takes {expected}"


def to_levels(raster: Raster, kind: ImageKind | None) -> np.ndarray:
    """A new (H, W, channels) uint8 array, on white, for an image that fits. Three channels are BGR."""
    values, bands = raster.values, kind.bands if kind else raster.shown
    kind = kind or ImageKind(bands, values.dtype.name, 0, 256**values.itemsize)
    low, high = kind.bounds.astype(np.result_type(values.dtype, np.float32))
    alpha = raster.alpha and bands < values.shape[2]
    full = opaque(values[..., -1]) if alpha else 1
    is_plain = values.dtype == np.uint8 and (kind.low, kind.high) == (0, 256) and not alpha
    if is_plain and kind.channels == 3:
        return cv2.cvtColor(values[..., :bands], cv2.COLOR_RGB2BGR if bands == 3 else cv2.COLOR_GRAY2BGR)
    levels = np.empty((*values.shape[:2], kind.channels), np.uint8)
    rows = _AT_ONCE // values[0].size + 1
    for top in range(0, len(values), rows):
        part = values[top : top + rows, :, :bands]
        if not is_plain:
            part = np.floor((np.fmin(np.fmax(part, low), high) - low) * (256 / (high - low))).clip(max=255)
        if alpha:
            cover = np.nan_to_num(values[top : top + rows, :, -1:] / full).clip(0, 1)
            part = np.rint(part * (1 if raster.premultiplied else cover) + 255 * (1 - cover)).clip(max=255)
        for channel in range(kind.channels):  # several times as fast as one copy with its last axis reversed
            levels[top : top + rows, :, channel] = part[..., {1: 0, 3: 2 - channel}.get(bands, channel)]
    return levels


def as_picture(levels: np.ndarray) -> np.ndarray:
    """BGR for people to see. Of other bands than three, the first ones are red, green and blue."""
    count = levels.shape[2]
    return levels if count == 3 else np.ascontiguousarray(levels[..., [2 % count, 1 % count, 0]])


def _family(dtype: str) -> str:
    """Types that may hold values on one scale."""
    return dtype if dtype == "uint8" else "float" if np.dtype(dtype).kind == "f" else "whole"


def _described(bands: int, dtype: str) -> str:
    return f"{bands} band{'s' * (bands != 1)} of {dtype}"
