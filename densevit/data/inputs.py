"""Turns a path, a PIL image or an array into the pixels that a model sees."""

import os

import numpy as np
from PIL import Image

from densevit.data.images import ImageSource, check_pixels, read_image
from densevit.errors import UserError

Input = ImageSource | np.ndarray


def read_input(image: Input) -> np.ndarray:
    """A new (H, W, 3) uint8 array in BGR order. An array that is given is RGB, as Pillow's are."""
    if isinstance(image, str | os.PathLike | Image.Image):
        return read_image(image)
    if not isinstance(image, np.ndarray):
        raise UserError(f"An image is a path, a PIL image or a NumPy array, not a {type(image).__name__}.")
    pixels = image[..., 0] if image.shape[2:] == (1,) else image
    if (
        image.dtype != np.uint8
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (3,), (4,))
        or not image.size
    ):
        raise UserError(
            "An array must be uint8 with the shape (H, W), (H, W, 3) for RGB or (H, W, 4) for RGBA, "
            f"not {image.dtype} with the shape {image.shape}."
        )
    check_pixels("The array", image.shape[1], image.shape[0])
    return read_image(Image.fromarray(pixels))
