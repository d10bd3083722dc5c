"""CIFAR-10-C and CIFAR-100-C (Hendrycks and Dietterich, arXiv 1903.12261), read from their .npy files."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from densevit.errors import UserError

# The archives hold four more, which are meant for validation.
NAMES = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur",
    "snow", "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip
SEVERITIES = 5


@dataclass
class Corrupted:
    """One corruption at one severity, as a data set."""

    pixels: np.ndarray
    labels: np.ndarray
    pipeline: Callable[[dict[str, Any]], Any]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Any:
        bgr = np.ascontiguousarray(self.pixels[index, :, :, ::-1])
        return self.pipeline(dict(img=bgr, gt_label=int(self.labels[index])))


def read_corruptions(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The RGB images and labels of "<corruption> <severity>". The images stay on the disk until read."""
    labels = _read(folder / "labels.npy")
    parts: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for name in NAMES:
        pixels = _read(path := folder / f"{name}.npy")
        is_rgb = pixels.dtype == np.uint8 and pixels.shape[3:] == (3,)
        if not is_rgb or labels.shape != pixels.shape[:1] or not len(labels) or len(labels) % SEVERITIES:
            raise UserError(
                f"{path} should hold an RGB image of bytes for each label, in {SEVERITIES} severities."
            )
        pairs = zip(np.split(pixels, SEVERITIES), np.split(labels, SEVERITIES), strict=True)
        parts |= {f"{name} {severity}": pair for severity, pair in enumerate(pairs, 1)}
    return parts


def _read(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise UserError(
            f"Could not read {path} ({error}). --corruptions takes the unpacked CIFAR-100-C."
        ) from error
