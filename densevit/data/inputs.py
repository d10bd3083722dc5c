"""Turns a path, a PIL image or an array into the pixels that a model sees."""

import os

import numpy as np
from PIL import Image

from densevit.data.decoding import ImageSource, Raster, check_pixels
from densevit.data.image_kind import ImageKind
from densevit.data.images import read_image, read_raster
from densevit.errors import UserError

Input = ImageSource | np.ndarray


def read_input(image: Input, kind: ImageKind | None = None) -> np.ndarray:
    """A new array, as `read_image` gives it. An array that is given has its bands last, in a file's order."""
    if isinstance(image, str | os.PathLike | Image.Image):
        return read_image(image, kind)
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}.")
    values = np.atleast_3d(np.asarray(image))
    bands = values.shape[2]
    if kind:
        fits = image.dtype.kind in "iuf" and bands == kind.bands
        wanted = f"{kind.dtype} with the shape (H, W, {kind.bands})"
    else:
        fits = image.dtype == np.uint8 and bands in (1, 3, 4)
        wanted = "uint8 with the shape (H, W), (H, W, 3) for RGB or (H, W, 4) for RGBA"
    if not fits or image.ndim not in (2, 3) or not image.size:
        raise UserError(f"An array must be {wanted}, not {image.dtype} with the shape {image.shape}.")
    check_pixels("The array", image.shape[1], image.shape[0])
    alpha = not kind and bands == 4
    return read_raster("The array", Raster(values, alpha, shown=bands - alpha), kind)
