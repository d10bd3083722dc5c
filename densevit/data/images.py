"""The one rule for reading images: as a viewer shows them, or as the config's `image_kind` says."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from densevit.data.decoding import ImageSource, Raster, name_of, open_pixels
from densevit.data.image_kind import ImageKind, Profile, as_picture, flatness, mismatch, profile_of, to_levels
from densevit.data.value_range import shared_if_alike
from densevit.errors import UserError

_BAND_PIXELS = 2**20
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".avif"}
)

# Upright width and height, whether EXIF turns it, its Profile's fields unless it is an ordinary picture, and
# an upright grey thumbnail.
Inspected = tuple[int, int, bool, tuple | None, bytes]
THUMBNAIL = (16, 16)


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


def read_image(source: ImageSource, kind: ImageKind | None = None, is_checked: bool = False) -> np.ndarray:
    """(H, W, channels) uint8, upright and on white. Three channels are BGR, as the hosts' pipelines expect.

    An image of another kind is refused. So is one that would come out blank, unless its set `is_checked`.
    """
    with open_pixels(source) as image:
        if isinstance(image, Raster):
            return read_raster(name_of(source), image, kind, is_checked)
        pixels = _read_picture(image.copy() if image is source else image)  # a caller's stays as it is
    return read_raster(name_of(source), Raster(pixels[..., ::-1]), kind) if kind else pixels


def read_raster(name: str, raster: Raster, kind: ImageKind | None, is_checked: bool = False) -> np.ndarray:
    profile = profile_of(raster, with_range=not (is_checked or (kind and kind.blanks)))
    differs = mismatch(kind, profile)
    if problem := differs or flatness(kind, profile):
        remedy = (
            "Give it images like those that it was trained on."
            + " If this one is rightly blank, add --cfg-options image_kind.blanks=1." * (not differs)
            if kind
            else "To train on such images, write the config with `densevit init`. For a trained model, say "
            "which values are black and white, as in --cfg-options image_kind.bands=1 "
            "image_kind.dtype=uint16 image_kind.low=0 image_kind.high=4096."
        )
        raise UserError(f"{name} {problem}. {remedy}")
    return to_levels(raster, kind)


def preview(source: ImageSource, side: int = 64) -> np.ndarray:
    """RGB bytes, at most `side` a side, of an image of any kind, stretched to its own range."""
    with open_pixels(source) as image:
        if isinstance(image, Raster):
            pixels = as_picture(_stretched(image, profile_of(image)))
        else:
            if image is not source:
                image.draft(None, (side, side))
            pixels = _read_picture(image.copy() if image is source else image)
    small = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
    small.thumbnail((side, side))
    return np.asarray(small)


def _stretched(raster: Raster, own: Profile) -> np.ndarray:
    if not own.low:
        return to_levels(raster, ImageKind(own.bands))
    low, high = shared_if_alike(np.array([own.low, own.high]))
    high = np.where(high > low, high, low + np.abs(low) + 1)
    return to_levels(raster, ImageKind(own.bands, own.dtype, tuple(low), tuple(high)))


def _read_picture(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    width, height = image.size
    pixels = np.empty((height, width, 3), np.uint8)
    rows = max(1, _BAND_PIXELS // max(width, 1))
    for top in range(0, height, rows):  # each conversion makes a copy, which a band keeps small
        band = image if rows >= height else image.crop((0, top, width, min(top + rows, height)))
        cv2.cvtColor(np.asarray(_on_white(band)), cv2.COLOR_RGB2BGR, pixels[top : top + rows])
    return pixels


def _on_white(image: Image.Image) -> Image.Image:
    """In RGB."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    ink, paper = image.convert("RGBA"), Image.new("RGB", image.size, "white")
    paper.paste(ink, mask=ink)
    return paper


def inspect_image(path: str) -> Inspected:
    """The facts of an image that decodes to its end."""
    with open_pixels(path) as image:
        if isinstance(image, Raster):
            (height, width, _), profile = image.values.shape, profile_of(image)
            is_ordinary = profile.dtype == "uint8" and profile.shown == profile.bands and not profile.alpha
            grid = image.values[:: height // 256 + 1, :: width // 256 + 1]
            grey = _stretched(image._replace(values=grid), profile)
            grey = (
                cv2.cvtColor(grey, cv2.COLOR_BGR2GRAY)
                if grey.shape[2] == 3
                else grey.mean(2).astype(np.uint8)
            )
            fields = None if is_ordinary else (*profile,)
            return width, height, image.sideways, fields, _thumbnail(Image.fromarray(grey))
        width, height = image.size
        image.draft("L", (1, 1))  # a JPEG then decodes in grey, at an eighth of its size
        stored = image.size
        image.load()
        # Pillow turns a TIFF as it loads it, and reports its upright size from the start.
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        sideways = image.size == stored and orientation in (5, 6, 7, 8)
        if orientation:
            ImageOps.exif_transpose(image, in_place=True)
        thumbnail = _thumbnail(image)
    return (height, width, True, None, thumbnail) if sideways else (width, height, False, None, thumbnail)


def _thumbnail(image: Image.Image) -> bytes:
    grey = image if image.mode == "L" else _on_white(image).convert("L")
    return grey.resize(THUMBNAIL, Image.Resampling.BOX).tobytes()


def size_mismatch(path: str, image: Inspected, size: tuple[Any, Any], labels: str) -> str | None:
    """How an inspected image differs from the width and height that its labels were made for, if it does."""
    width, height, sideways = image[:3]
    if (width, height) == size:
        return None
    cause = " once its EXIF rotation is applied" if sideways else ""
    return f"{path} is {width}x{height}{cause}, but {labels} is {size[0]}x{size[1]}"
