"""The switches of `--augment`."""

import re
from collections.abc import Collection

from mmengine import Config

from densevit.adapt.pipelines import add_window, pipelines_of
from densevit.configure.overrides import dicts_in
from densevit.configure.parts import type_name
from densevit.errors import UserError

_NEEDED = re.compile(r"Load.*|Pack.*|RandomWindow|TrainView|Pad|FilterAnnotations")
# These mix in other images, which only a data set that wraps another can give.
_MIXING = re.compile(r"(Random)?Mosaic|MixUp|CopyPaste")


def switch_augmentation(config: Config, switches: Collection[str], changes: list[str]) -> None:
    if "none" in switches:
        _stop_augmenting(config)
        changes.append("Training images are only resized and cropped (--augment none).")
    if "no-mirror" in switches:
        stop_mirroring(config)
        changes.append("Images are not mirrored (--augment no-mirror).")
    if "rotate" in switches:
        for steps in pipelines_of(config, "train"):
            if views := [step for step in steps if type_name(step) in ("RandomWindow", "TrainView")]:
                views[0]["rotate"] = True
            else:
                add_window(config, steps, dict(type="densevit.RandomWindow", rotate=True))
        changes.append("Training images are turned by any angle (--augment rotate).")


def stop_mirroring(config: Config) -> None:
    for step in dicts_in(list(config.values())):
        if type_name(step) == "RandomFlip":
            step.update(prob=0.0, direction="horizontal")
        elif type_name(step) == "TrainView":
            step["flip"] = 0.0


def _stop_augmenting(config: Config) -> None:
    if any(_MIXING.fullmatch(type_name(step)) for step in dicts_in(config.train_dataloader)):
        raise UserError("--augment none cannot undo this config's mixing of images. Start from another.")
    resizing = [step for step in pipelines_of(config, "val")[0] if type_name(step) == "Resize"]
    for steps in pipelines_of(config, "train"):
        steps[:] = [step for step in steps if _NEEDED.fullmatch(type_name(step))]
        names = [*map(type_name, steps)]
        if "RandomWindow" in names:
            steps[names.index("RandomWindow")].update(jitter=1.0, rotate=False)
        elif "TrainView" in names:
            steps[names.index("TrainView")].update(padding=0, flip=0.0, rand_augment=None, rotate=False)
        else:
            at = sum(name.startswith("Load") for name in names)
            steps[at:at] = [step.copy() for step in resizing]
    for part in dicts_in(config.model):
        part.update({key: 0.0 for key in ("mixup", "cutmix", "erasing") if part.get(key)})
