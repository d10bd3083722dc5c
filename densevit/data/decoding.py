"""Opens image files, within the limits. Pillow reads pictures, and tifffile and libpng the values it cuts."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from densevit.errors import UserError

MAX_PIXELS = 80_000_000
MAX_BANDS = 128  # the most that OpenCV, and so every host's Resize, takes
MAX_BYTES = 2**31

ImageSource = str | os.PathLike[str] | Image.Image

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH = 24  # the byte that holds the bits of a sample
_GDAL_NODATA = 42113

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # or odd tags are printed at every reading


class Raster(NamedTuple):
    """An image as numbers."""

    values: np.ndarray  # (H, W, bands), upright
    alpha: bool = False  # the last band is transparency
    premultiplied: bool = False
    shown: int = 0  # how many of the first bands make a grey or an RGB picture, if any do
    nodata: float | None = None
    sideways: bool = False  # the file stores it turned by a quarter


def name_of(source: ImageSource) -> str:
    return "The image" if isinstance(source, Image.Image) else os.fspath(source)


def check_pixels(name: str, width: int, height: int, bands: int = 1, depth: int = 1) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{name} is {width}x{height}, above the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
        )
    if bands > MAX_BANDS:
        raise UserError(f"{name} has more than {MAX_BANDS} bands or pages, the limit. Save fewer of them.")
    if width * height * bands * depth > MAX_BYTES:
        raise UserError(f"{name} unpacks to more than {MAX_BYTES >> 30} GiB, the limit. Cut it into tiles.")


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Pillow's image, within the limit and not yet decoded. A failure in the block names the file."""
    with _opened(source) as file, _picture(name_of(source), file) as image:
        yield image


@contextmanager
def open_pixels(source: ImageSource) -> Iterator[Image.Image | Raster]:
    """An 8-bit picture as `open_image` gives it, or else the decoded values."""
    name = name_of(source)
    with _opened(source) as file:
        start = b"" if isinstance(file, Image.Image) else file.peek(_PNG_DEPTH + 1)
        if start.startswith(_TIFF_STARTS) and (raster := _read_tiff(name, file)):
            yield raster
            return
        with _picture(name, file) as image:
            if start and image.format == "PNG" and start[_PNG_DEPTH] == 16:
                from imagecodecs import png_decode

                file.seek(0)
                values = np.atleast_3d(png_decode(file.read()))
                yield _upright(_orientation(image), values, alpha=values.shape[2] in (2, 4))
            elif image.mode.startswith(("I", "F")):
                values = np.atleast_3d(np.asarray(image))  # first, as loading turns a TIFF and drops its tag
                yield _upright(_orientation(image), values)
            else:
                yield image


@contextmanager
def _opened(source: ImageSource) -> Iterator[Any]:
    """Pillow gets a file and not its name, by which it would map a sideways TIFF into stripes."""
    name = name_of(source)
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else open(source, "rb") as file:
            yield file
    except Image.DecompressionBombError:
        raise UserError(f"{name} is above the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except FileNotFoundError:
        raise UserError(f"{name} does not exist.") from None
    except UserError:
        raise
    except Exception as error:  # the decoders' errors for damaged files share no base class
        cause = "its format is unknown" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(f"{name} is not a readable image ({cause}). Replace or remove it.") from error


@contextmanager
def _picture(name: str, file: Any) -> Iterator[Image.Image]:
    with nullcontext(file) if isinstance(file, Image.Image) else Image.open(file) as image:
        check_pixels(name, *image.size)
        yield image


def _orientation(image: Image.Image) -> int | None:
    return image.getexif().get(ExifTags.Base.Orientation)


def _read_tiff(name: str, file: IO[bytes]) -> Raster | None:
    """The full-size pages' bands, in order. None for a picture in a palette, in inks or in fewer bits."""
    from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

    with TiffFile(file) as tiff:
        listed: list[Any] = list(islice(tiff.pages, 16 * MAX_BANDS))  # each may have overviews
        whole = [page for page in listed if not (page.is_reduced or page.is_mask)] or listed
        if not whole:
            raise ValueError("it has no pages")
        first = max(whole, key=lambda page: page.imagewidth * page.imagelength)
        width, height = first.imagewidth, first.imagelength
        pages = [page for page in whole if (page.imagewidth, page.imagelength) == (width, height)]
        bands = sum(page.samplesperpixel * page.imagedepth for page in pages)
        colours = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.RGB: 3}.get(first.photometric, 0)
        is_deep = first.bitspersample > 8 and first.photometric == PHOTOMETRIC.MINISWHITE
        if (len(pages) == 1 and not (colours or is_deep)) or first.bitspersample < 8:
            return None
        check_pixels(name, width, height, bands, first.dtype.itemsize)
        if any(page.dtype != first.dtype for page in pages) or first.dtype.kind == "c":
            raise UserError(f"{name} has complex values, or pages of several types. Save it with one type.")
        if (tiff.imagej_metadata or {}).get("images", 1) > bands:
            raise ValueError("it lists fewer pages than its ImageJ stack has")
        # tifffile's axes are planes, depth, height, width and interleaved samples.
        parts = [page.asarray(squeeze=False, maxworkers=1).transpose(2, 3, 0, 1, 4) for page in pages]
        parts = [part.reshape(height, width, -1) for part in parts]
        values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)
        nodata = None
        with suppress(TypeError, ValueError):  # tifffile's own reading is 0 where it fails
            nodata = float(first.tags.valueof(_GDAL_NODATA))
        raster = _upright(first.tags.valueof("Orientation"), values, nodata=nodata)
    if len(pages) > 1:
        return raster._replace(shown=0)
    last = (EXTRASAMPLE.UNASSALPHA, *first.extrasamples)[-1]  # OpenCV does not mark its alpha
    is_marked = (
        bands > max(colours, 1) and last != EXTRASAMPLE.UNSPECIFIED and (first.extrasamples or bands == 4)
    )
    premultiplied = last == EXTRASAMPLE.ASSOCALPHA
    alpha = premultiplied or bool(is_marked and not _is_measured(values))
    if alpha and (values[..., -1] == opaque(values[..., -1])).all():
        raster, bands, alpha = raster._replace(values=raster.values[..., :-1]), bands - 1, False
    shown = 3 if colours == 3 else (bands - alpha) * (bands - alpha in (1, 3))
    return raster._replace(alpha=alpha, premultiplied=premultiplied, shown=shown)


def opaque(alpha: np.ndarray) -> float:
    """The value that hides all. A wide type may hold the alpha of a narrower one."""
    most = float(np.fmax.reduce(alpha, axis=None, initial=0))
    return 1 if alpha.dtype.kind == "f" and most <= 1 else max(2 ** int(most).bit_length() - 1, 255)


def _is_measured(values: np.ndarray) -> bool:
    """Whether a band that is marked as alpha is data. GDAL and tifffile mark a fourth one so unless told.

    Transparency is opaque over some of the image, or smooth, or else is what draws a picture in one ink.
    """
    rows = np.nan_to_num(values[:: len(values) // 64 + 1].astype(np.float64))
    band, full = rows[..., -1], opaque(values[..., -1])
    if (band == full).mean() > 0.05 or not np.ptp(rows[..., :-1], axis=(0, 1)).any():
        return False
    between = (band > 0) & (band != full)
    bends = np.abs(np.diff(band, 2))[between[:, 1:-1]]
    return between.mean() > 0.1 and bends.size > 0 and bends.mean() > (values.dtype.kind != "f")


def _upright(orientation: int | None, values: np.ndarray, alpha: bool = False, **facts: Any) -> Raster:
    sideways = orientation in (5, 6, 7, 8)
    values = values.swapaxes(0, 1) if sideways else values
    values = values[:: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
    return Raster(values, alpha, shown=values.shape[2] - alpha, sideways=sideways, **facts)
