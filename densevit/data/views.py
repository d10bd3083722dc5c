"""The pipeline steps that make a classifier's sample from a loaded image."""

from collections.abc import Callable, Mapping
from typing import Any

import cv2
import torch
from mmcv.transforms import BaseTransform
from mmengine.structures import BaseDataElement
from PIL import Image
from torchvision.transforms import InterpolationMode, v2

from densevit.errors import UserError, unknown_name
from densevit.registry import TRANSFORMS

INTERPOLATIONS = {"bicubic": InterpolationMode.BICUBIC, "bilinear": InterpolationMode.BILINEAR}


class View(BaseTransform):
    """Gives `inputs`, C x H x W bytes in RGB or the file's order, and `data_samples`, with any `gt_label`.

    The steps run on Pillow's images, as the published recipes' did.
    """

    steps: list[Callable]

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        pixels = results["img"]
        image: Any
        if is_colour := pixels.shape[2] == 3:
            image = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
        else:  # a batch of grey images, which are all changed alike
            image = torch.from_numpy(pixels).permute(2, 0, 1)[:, None]
        for step in self.steps:
            image = step(image)
        meta = dict(img_path=results.get("img_path"), ori_shape=results["img"].shape[:2])
        label = {key: results[key] for key in ("gt_label",) if key in results}
        inputs = v2.functional.pil_to_tensor(image) if is_colour else image[:, 0]
        return dict(inputs=inputs, data_samples=BaseDataElement(metainfo=meta, **label))


@TRANSFORMS.register_module()
class TrainView(View):
    """A random square of side `size`.

    Args:
        scale: The range of the share of the image that it covers.
        padding: Instead shifts the whole image by up to this many pixels, as is usual on CIFAR.
        flip: The chance of a horizontal flip.
        rand_augment: The arguments of `RandAugment`, or None.
        rotate: Turns the square by any angle.
    """

    def __init__(
        self,
        size: int = 224,
        scale: tuple[float, float] = (0.08, 1.0),
        padding: int | None = None,
        flip: float = 0.5,
        rand_augment: Mapping[str, Any] | None = None,
        interpolation: str = "bicubic",
        rotate: bool = False,
    ) -> None:
        mode = _mode(interpolation)
        if padding is None:
            self.steps = [v2.RandomResizedCrop(size, scale, interpolation=mode)]
        else:
            self.steps = [v2.Resize((size, size), mode), v2.RandomCrop(size, padding)]
        self.steps += [v2.RandomHorizontalFlip(flip)] if flip else []
        self.steps += [v2.RandomRotation(180, InterpolationMode.BILINEAR, fill=128)] if rotate else []
        self.steps += [RandAugment(mode, **rand_augment)] if rand_augment else []


@TRANSFORMS.register_module()
class TestView(View):
    """The central `size` square, which spans `crop` of the shorter side. None squashes the whole image."""

    def __init__(self, size: int = 224, crop: float | None = 0.875, interpolation: str = "bicubic") -> None:
        mode = _mode(interpolation)
        if crop is None:
            self.steps = [v2.Resize((size, size), mode)]
        elif 0 < crop <= 1:
            self.steps = [_trim, v2.Resize(int(size / crop), mode), v2.CenterCrop(size)]
        else:
            raise UserError(f"crop={crop} must be above 0 and at most 1, or None.")


class RandAugment:
    """torchvision's operations at the strength that recipes written for timm mean.

    There the magnitude is out of 10, not 30, varies by `std`, and each operation is skipped half the time.
    """

    def __init__(
        self, mode: InterpolationMode, operations: int = 2, magnitude: float = 9, std: float = 0.5
    ) -> None:
        if not 0 <= magnitude <= 10:
            raise UserError(f"RandAugment's magnitude is from 0 to 10, not {magnitude}.")
        self.operations, self.magnitude, self.std = operations, magnitude, std
        self.levels, self.for_tensors = (  # torchvision turns and shears no tensor bicubically
            [v2.RandAugment(1, level, 101, each, fill=128) for level in range(101)]
            for each in (mode, InterpolationMode.BILINEAR)
        )

    def __call__(self, image: Any) -> Any:
        levels = self.levels if isinstance(image, Image.Image) else self.for_tensors
        for _ in range(self.operations):
            if torch.rand(()) < 0.5:
                magnitude = (self.magnitude + self.std * torch.randn(())).clamp(0, 10)
                image = levels[round(10 * magnitude.item())](image)
        return image


def _mode(name: str) -> InterpolationMode:
    if name not in INTERPOLATIONS:
        raise unknown_name("interpolation", name, INTERPOLATIONS)
    return INTERPOLATIONS[name]


def _trim(image: Any) -> Any:
    """Cuts off the far ends of a strip: enlarging its shorter side would take gigabytes."""
    size = v2.functional.get_size(image)
    kept = [min(side, 16 * min(size)) for side in size]
    return image if kept == size else v2.functional.center_crop(image, kept)
