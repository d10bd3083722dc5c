"""Reads label files as one integer a pixel, whichever way they are stored.

A pixel's code is its palette index or grey value. A colour that is not a grey has the code COLOUR + 0xRRGGBB,
so black in an RGB file and 0 in a grey one are the same label.
"""

import os
import re
from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image, ImageOps

from densevit.data.decoding import open_image
from densevit.errors import UserError

COLOUR = 1 << 24
MAX_VALUES = 4096
LOSSY_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_LOSSY = ("JPEG", "MPO")


def colour_code(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOUR | red << 16 | green << 8 | blue


def code_of(value: int | str) -> int:
    """The code of a value as configs write it: a number, or a colour such as "#ff8000"."""
    if isinstance(value, int):
        return value
    if isinstance(value, str) and re.fullmatch("#[0-9a-fA-F]{6}", value):
        return colour_code(*bytes.fromhex(value[1:]))
    raise UserError(f"{value!r} is not a mask value. Write a whole number, or a colour such as '#ff8000'.")


def value_of(code: int) -> int | str:
    return f"#{code - COLOUR:06x}" if code >= COLOUR else code


def _codes(path: str | os.PathLike[str], image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode in ("1", "LA") or image.format in _LOSSY:
        image = image.convert("L")
    if len(image.getbands()) == 1:
        codes = np.asarray(image)
        if image.mode == "F" and (codes % 1).any():
            raise UserError(
                f"{path} holds fractions. A mask holds a whole number or a colour for each class."
            )
        return codes.astype(np.int32) if image.mode == "F" else codes
    red, green, blue = (np.asarray(band) for band in image.convert("RGB").split())
    codes = COLOUR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where((red == green) & (green == blue), red, codes)


def read_codes(path: str | os.PathLike[str]) -> np.ndarray:
    with open_image(path) as image:
        return _codes(path, image)


def split_runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The value and the length of each run of equal neighbours, row after row."""
    flat = codes.ravel()
    edges = np.ones(flat.size + 1, bool)
    np.not_equal(flat[1:], flat[:-1], out=edges[1:-1])
    bounds = np.flatnonzero(edges)
    return flat[bounds[:-1]], bounds[1:] - bounds[:-1]


def find_runs(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The distinct codes and, for each run of equal neighbours, its index among them and its length.

    Label maps have few runs, so this sorts little and needs no table as large as the range of the codes.
    """
    values, lengths = split_runs(codes)
    return *np.unique(values, return_inverse=True), lengths


def inspect_mask(path: str, soft: bool = False) -> tuple[int, int, dict[int, tuple[int, int, int | None]]]:
    """Width, height and, for each code, its pixels, its runs and the code of its palette colour, if any.

    Only a `soft` mask, which is cut at a threshold, may be a JPEG.
    """
    with open_image(path) as image:
        if image.format in _LOSSY and not soft:
            raise UserError(
                f"{path} is a JPEG, which blurs labels. Export the masks again as PNG or, for two classes, "
                "set threshold=128 on the data set."
            )
        codes = _codes(path, image)
        palette = image.getpalette() if image.mode == "P" else None
    distinct, which, lengths = find_runs(codes)
    if len(distinct) > MAX_VALUES:
        raise UserError(
            f"{path} has over {MAX_VALUES:,} different values, so it is a picture and not a mask."
        )
    found = {}
    for code, pixels, runs in zip(
        distinct.tolist(), np.bincount(which, lengths), np.bincount(which), strict=True
    ):
        colour = palette[3 * code : 3 * code + 3] if palette else None
        found[code] = int(pixels), int(runs), colour_code(*colour) if colour else None
    return codes.shape[1], codes.shape[0], found


def read_mask(path: str | os.PathLike[str], table: Mapping[int, int]) -> np.ndarray:
    """(H, W) labels by `table`, from code to label: uint8, or uint16 where the labels need it."""
    codes = read_codes(path)
    if codes.dtype == np.uint8 and max(table.values()) < 256:
        lookup = np.array([table.get(code, -1) for code in range(256)], np.int16)
        if (labels := cv2.LUT(codes, lookup)).min() >= 0:
            return labels.astype(np.uint8)
    distinct, which, lengths = find_runs(codes)
    if unknown := [code for code in distinct.tolist() if code not in table]:
        raise UserError(f"{path} holds the value {value_of(unknown[0])}, which belongs to no class.")
    labels = np.array([table[code] for code in distinct.tolist()], np.min_scalar_type(max(table.values())))
    return np.repeat(labels[which], lengths).reshape(codes.shape)
