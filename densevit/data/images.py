"""The one rule for reading images: as a viewer shows them, in 8-bit colour, up to a pixel limit."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from densevit.errors import UserError

MAX_PIXELS = 80_000_000
_BAND_PIXELS = 2**20
IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"})

ImageSource = str | os.PathLike[str] | Image.Image
# Upright width and height, whether EXIF turns it, and the largest value if it has 16 bits.
Inspected = tuple[int, int, bool, int | None]


def is_clutter(name: str) -> bool:
    """Whether a file or folder is hidden, or was left behind by an archiver."""
    return name.startswith(".") or name == "__MACOSX"


def list_images(folder: str | os.PathLike[str]) -> list[Path]:
    return list_files(folder, IMAGE_SUFFIXES)


def list_files(folder: str | os.PathLike[str], suffixes: Collection[str]) -> list[Path]:
    """The files in and below a folder that end in one of `suffixes`, in any case, sorted."""
    found = []
    trails: dict[str, tuple[Path, ...]] = {}
    for parent, folders, files in os.walk(folder, followlinks=True):
        trail = (*trails.pop(parent, ()), Path(parent).resolve())
        # A link back to a folder on the way here would be walked without end.
        folders[:] = [
            name
            for name in folders
            if not is_clutter(name)
            and not any(step.is_relative_to(Path(parent, name).resolve()) for step in trail)
        ]
        trails.update({os.path.join(parent, name): trail for name in folders})
        found += [
            os.path.join(parent, name)
            for name in files
            if os.path.splitext(name)[1].lower() in suffixes and not is_clutter(name)
        ]
    return [Path(path) for path in sorted(found)]


def name_of(source: ImageSource) -> str:
    return "The image" if isinstance(source, Image.Image) else os.fspath(source)


def check_pixels(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(
            f"{name} is {width}x{height}, above the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
        )


@contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """An image within the limit, not yet decoded. A failure to decode it in the block names the file."""
    name = name_of(source)
    try:
        with nullcontext(source) if isinstance(source, Image.Image) else Image.open(source) as image:
            check_pixels(name, *image.size)
            yield image
    except Image.DecompressionBombError:
        raise UserError(f"{name} is above the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.") from None
    except FileNotFoundError:
        raise UserError(f"{name} does not exist.") from None
    except (OSError, SyntaxError, ValueError) as error:  # Pillow raises all three for damaged files
        raise UserError(f"{name} is not a readable image ({error}). Replace or remove it.") from error


def check_mode(name: str, image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise UserError(
            f"{name} has signed or 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits."
        )


def read_image(source: ImageSource) -> np.ndarray:
    """(H, W, 3) uint8 in BGR order, which the hosts' pipelines expect.

    EXIF orientation is applied, alpha is dropped, and 16 bits are cut to their upper 8.
    """
    with open_image(source) as image:
        check_mode(name_of(source), image)
        upright = image.copy() if image is source else image  # a caller's image stays as it is
        ImageOps.exif_transpose(upright, in_place=True)
        upright.info.pop("transparency", None)
        width, height = upright.size
        pixels = np.empty((height, width, 3), np.uint8)
        rows = max(1, _BAND_PIXELS // max(width, 1))
        for top in range(0, height, rows):  # each conversion makes a copy, which a band keeps small
            band = upright if rows >= height else upright.crop((0, top, width, min(top + rows, height)))
            _write_bgr(band, pixels[top : top + rows])
        return pixels


def _write_bgr(image: Image.Image, out: np.ndarray) -> None:
    if image.mode.startswith("I;16"):
        out[:] = (np.asarray(image) >> 8)[..., None]
    else:
        cv2.cvtColor(
            np.asarray(image if image.mode == "RGB" else image.convert("RGB")), cv2.COLOR_RGB2BGR, out
        )


def inspect_image(path: str) -> Inspected:
    """The facts of an image that decodes to its end."""
    with open_image(path) as image:
        check_mode(path, image)
        width, height = image.size
        image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
        stored = image.size
        image.load()
        # Pillow turns a TIFF as it loads it, and reports its upright size from the start.
        sideways = image.size == stored and image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        peak = int(np.asarray(image).max()) if image.mode.startswith("I;16") else None
    return (height, width, True, peak) if sideways else (width, height, False, peak)


def size_mismatch(path: str, image: Inspected, size: tuple[Any, Any], labels: str) -> str | None:
    """How an inspected image differs from the width and height that its labels were made for, if it does."""
    width, height, sideways, _ = image
    if (width, height) == size:
        return None
    cause = " once its EXIF rotation is applied" if sideways else ""
    return f"{path} is {width}x{height}{cause}, but {labels} is {size[0]}x{size[1]}"
