"""A trained model, ready for images."""

import os
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import Compose
from PIL import Image

from densevit.checkpoints.reading import Source
from densevit.configure.parts import image_kind_of, test_set_of
from densevit.console import quiet
from densevit.data.image_kind import ImageKind
from densevit.data.inputs import Input, read_input
from densevit.engine.acceleration.prediction import Accelerator
from densevit.engine.hardware.device import autocast, choose_device, to_device
from densevit.engine.hardware.precision import precision_for
from densevit.errors import UserError
from densevit.inference.batching import Key, batch_size, batches
from densevit.inference.outputs import images_in, is_video, refuse_empty
from densevit.inference.video import Frame, Video
from densevit.layers.convolutions import allow_packing
from densevit.models.build import building, scope_of
from densevit.ops import backend
from densevit.tasks import task_of
from densevit.tasks.base import Task
from densevit.tasks.results import Naming
from densevit.trained import load_trained, open_model

SMALLEST_WINDOW = 32
_IMAGE_LOADERS = ("LoadImage", "LoadImageFromFile")


class Predictor:
    """Gives a Segmentation, Detections or TopClasses for an image, as the model's task has it.

    Args:
        config: a model's file, which says all, or a published model's name; or, before `weights`, a config:
            a path, a shipped name, `mmdet::...`, `mmseg::...` or a Config.
        weights: the whole model's: a path, a URL or `hf:OWNER/NAME`. Nothing else is downloaded.
        device: "cpu", "cuda" or "cuda:N"; by default a GPU if there is one.
        precision: "fp32", "bf16" or "fp16".
        window: cut larger images into square windows of this side, in place of shrinking them whole.
        overlap: the pixels that neighbouring windows share at least; by default a quarter of a window.
        compile: True compiles the model's blocks, and False never does. By default a GPU compiles once the
            images so far would have repaid it.
        eager: use neither compilation nor our Triton kernels.
        cfg_options: changes to the config, such as {"model.test_cfg.mode": "whole"}.
        verbose: say what was loaded, and show the progress of long work. Warnings always show.
    """

    def __init__(
        self,
        config: Source | Config | None = None,
        weights: Source | None = None,
        device: str | torch.device = "auto",
        precision: str = "auto",
        window: int | None = None,
        overlap: int | None = None,
        compile: bool | str = "auto",
        *,
        eager: bool = False,
        cfg_options: Mapping[str, Any] | None = None,
        verbose: bool = False,
    ) -> None:
        given, file = open_model(config, weights, cfg_options)
        self.task, self.dataset = task_of(given), test_set_of(given)
        self.window, self.overlap = window, self._checked_overlap(window, overlap)
        self.device = choose_device(str(device))
        self._console = nullcontext if verbose else quiet
        if "model" not in given or not self.dataset.get("pipeline"):
            raise UserError("The config needs a model and a test_dataloader, whose pipeline prepares images.")
        if not self.task.predicts_classes(given.model):
            raise UserError(f"A {given.model.type} predicts no classes. Use `densevit test` for this config.")
        with scope_of(given), warnings.catch_warnings(), self._console():
            warnings.filterwarnings("ignore", module="mm(cv|det|seg)")  # they are about training
            trained = load_trained(given, file)
            with building("test pipeline"):
                self._pipeline = Compose(_without_loading(test_set_of(trained.config)["pipeline"]))
            self.config, self.naming = trained.config, trained.naming
            self.image_kind = ImageKind.of(image_kind_of(trained.config))
            self.precision = precision_for(trained.model, given, precision, self.device, training=False)
            self.model = to_device(trained.model, self.device)
            self._predict = partial(_predict, self.task, self.naming)
            self._backend = partial(backend.using, "torch") if eager else nullcontext
            compilation = "off" if eager or not compile else "blocks" if compile is True else str(compile)
            if compilation in ("off", "auto"):
                allow_packing(self.model)
            with self._backend():
                self._accelerator = Accelerator(
                    self.model,
                    self.precision,
                    compilation,
                    self.task.varying_sizes(False),
                    None,
                    self._predict,
                )

    @property
    def classes(self) -> tuple[str, ...]:
        """The name of each label."""
        return self.naming.classes

    @property
    def threshold(self) -> float:
        """The score from which a detection counts: the one that training chose, or else 0.3."""
        return self.naming.threshold

    def __call__(self, images: Input | Iterable[Input], *, probabilities: bool = False) -> Any:
        """The result for a path, a PIL image or an array. Several of them, a folder or a video give a list.

        With `probabilities`, a Segmentation has them. Other results always have their scores.
        """
        single = str | bytes | os.PathLike | Image.Image | np.ndarray | torch.Tensor
        if isinstance(images, Iterable) and not isinstance(images, single):
            return self._of_several(images, probabilities)
        if (path := _path_of(images)) and path.is_dir():
            return self._of_several(images_in(path) or refuse_empty([path]), probabilities)
        if path and is_video(path):
            return [result for _, result in self.video(path, probabilities=probabilities)]
        pixels = read_input(path or images, self.image_kind)  # type: ignore[arg-type]
        (result,) = self._predict_batch([pixels], probabilities)
        return replace(result, path=path, image_kind=self.image_kind)

    def video(
        self, path: str | os.PathLike[str], *, probabilities: bool = False
    ) -> Iterator[tuple[Frame, Any]]:
        """Each frame of a video's file with its result, as they come."""
        frames = self.predict_frames(self.open_video(Path(path).expanduser()), probabilities)
        return ((frame, result) for frame, _, result in frames)

    def open_video(self, path: Path) -> Video:
        return Video(path, grey=bool(self.image_kind and self.image_kind.bands == 1))

    def predict_frames(
        self, video: Video, probabilities: bool = False
    ) -> Iterator[tuple[Frame, np.ndarray, Any]]:
        read = ((frame, read_input(frame.image, self.image_kind)) for frame in video)
        for frame, pixels, result in self.predict_each(read, probabilities):
            if isinstance(result, UserError):
                raise UserError(f"{video.path}: {result}") from result
            yield (
                frame,
                pixels,
                replace(result, frame=frame.number, time=frame.time, image_kind=self.image_kind),
            )

    def predict_each(
        self, images: Iterable[tuple[Key, np.ndarray]], probabilities: bool = False
    ) -> Iterator[tuple[Key, np.ndarray, Any]]:
        """Adds to each key and array from `read_input` its result, or else the `UserError` that it caused."""

        def attempt(batch: list[np.ndarray]) -> list[Any]:
            try:
                return self._predict_batch(batch, probabilities)
            except UserError as error:
                if len(batch) == 1:
                    return [error]
            return [result for pixels in batch for result in attempt([pixels])]

        for batch in batches(images, self._batch_size):
            for (key, pixels), result in zip(batch, attempt([pixels for _, pixels in batch]), strict=True):
                yield key, pixels, result

    def _of_several(self, images: Iterable[Any], probabilities: bool) -> list[Any]:
        def is_image(each: Any) -> bool:
            path = _path_of(each)
            return (
                not (path.is_dir() or is_video(path)) if path else isinstance(each, Image.Image | np.ndarray)
            )

        results = []
        for are_images, some in groupby(images, is_image):
            if not are_images:
                results += [self(each, probabilities=probabilities) for each in some]
                continue
            read = ((_path_of(each), read_input(_path_of(each) or each, self.image_kind)) for each in some)
            for path, _, result in self.predict_each(read, probabilities):
                if isinstance(result, UserError):
                    raise result
                results.append(replace(result, path=path, image_kind=self.image_kind))
        return results

    def _batch_size(self, pixels: np.ndarray) -> int:
        """For images like this one."""
        with suppress(RuntimeError, cv2.error):
            if not self._has_windows(pixels):
                return batch_size(self._prepared(pixels)["inputs"].shape[1:], self.device)
        return 1

    def _has_windows(self, pixels: np.ndarray) -> bool:
        return self.window is not None and max(pixels.shape[:2]) > self.window

    def _predict_batch(self, images: list[np.ndarray], probabilities: bool) -> list[Any]:
        """The arrays are left unchanged."""
        whole = partial(self._predict_whole, probabilities=probabilities)
        results = iter(whole([pixels for pixels in images if not self._has_windows(pixels)]))
        in_windows: Any = self.task.in_windows
        with self._console():
            return [
                in_windows(lambda part: whole([part])[0], pixels, self.window, self.overlap)
                if self._has_windows(pixels)
                else next(results)
                for pixels in images
            ]

    def _predict_whole(self, images: list[np.ndarray], probabilities: bool) -> list[Any]:
        """Only inputs of one size share a pass, since padding would change their results."""
        results: dict[int, Any] = {}
        alike: dict[Any, dict[int, Any]] = defaultdict(dict)
        try:
            for index, data in enumerate(map(self._prepared, images)):
                alike[data["inputs"].shape, data["data_samples"].get("img_shape")][index] = data
            for group in alike.values():
                batch = {key: [data[key] for data in group.values()] for key in ("inputs", "data_samples")}
                with (
                    self._console(),
                    self._backend(),
                    self._accelerator.running(batch),
                    torch.no_grad(),
                    autocast(self.device, self.precision),
                ):
                    results.update(zip(group, self._predict(self.model, batch, probabilities), strict=True))
        except (RuntimeError, cv2.error) as error:  # a sliver resized to nothing, or too little memory
            (height, width), reason = images[0].shape[:2], str(error).strip().partition("\n")[0]
            raise UserError(
                f"The model cannot take a {width}x{height} image ({reason}). Resize it, or use windows."
            ) from error
        return [results[index] for index in range(len(images))]

    def _prepared(self, pixels: np.ndarray) -> Any:
        shape = pixels.shape[:2]
        if self.dataset["pipeline"][0].get("to_float32"):
            pixels = pixels.astype(np.float32)
        try:
            return self._pipeline(dict(img=pixels, img_shape=shape, ori_shape=shape, img_path="", img_id=0))
        except TypeError as error:  # the hosts' steps check their options only now
            raise UserError(f"The config's test pipeline fails: {error}. Check its options.") from error

    def _checked_overlap(self, window: int | None, overlap: int | None) -> int:
        if window is None:
            if overlap is not None:
                raise UserError("An overlap is between windows. Give the window's size too.")
            return 0
        if not self.task.in_windows:
            raise UserError("Windows are for segmentation and detection. A classifier sees the whole image.")
        overlap = window // 4 if overlap is None else overlap
        if window < SMALLEST_WINDOW or not 0 <= overlap <= 0.75 * window:
            raise UserError(
                f"A window is at least {SMALLEST_WINDOW} pixels, and its overlap from 0 to three quarters "
                f"of it, not {window} and {overlap}."
            )
        return overlap


def _predict(
    task: Task, naming: Naming, model: Any, batch: dict[str, Any], probabilities: bool = False
) -> list[Any]:
    batch = model.data_preprocessor(batch, False)
    return task.predict(model, batch["inputs"], batch["data_samples"], naming, probabilities)


def _path_of(image: Any) -> Path | None:
    return Path(image).expanduser() if isinstance(image, str | os.PathLike) else None


def _without_loading(pipeline: list[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The steps that follow the reading of an image, less those that read its annotations."""
    kinds = [str(step["type"]).rpartition(".")[2] for step in pipeline]
    if kinds[0] not in _IMAGE_LOADERS or pipeline[0].get("color_type", "color") != "color":
        raise UserError(
            f"The config's test pipeline starts with {dict(pipeline[0])}, but prediction reads ordinary "
            "colour images, as densevit.LoadImage does. Use `densevit test` for this config."
        )
    return [step for step, kind in zip(pipeline, kinds, strict=True) if not kind.startswith("Load")]
