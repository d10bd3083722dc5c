"""Predicts many files and writes the results. With a GPU, reading and writing run beside the model."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from densevit.console import Progress, printable
from densevit.data.image_kind import as_picture
from densevit.data.images import IMAGE_SUFFIXES, read_image
from densevit.errors import UserError
from densevit.files import writing_to
from densevit.inference.outputs import (
    CLASSES,
    LABELS,
    OVERLAYS,
    PRELABELS,
    RESULTS,
    Job,
    claim,
    is_video,
    json_list,
)
from densevit.inference.predictor import Predictor
from densevit.inference.prelabels import prelabelling

# For reading, and as many for writing. The model alone keeps a CPU busy, and each thread holds an image.
THREADS = {"cpu": 0, "cuda": 3}
_LARGEST_JPEG_SIDE = 65500


def predict_files(
    predictor: Predictor,
    jobs: Sequence[Job],
    out: Path,
    min_score: float | None = None,
    labels: str | None = None,
) -> list[str]:
    """Writes the results to `out`, and returns why any file was skipped.

    `min_score` is for overlays and pre-labels, and `labels` is the format of those.
    """
    if labels and not predictor.task.dense:
        raise UserError("--labels writes boxes and polygons, and a classifier gives neither. Drop it.")
    records = predictor.task.records(predictor.naming, predictor.dataset, [job.path for job in jobs])
    with writing_to(out):
        claim(out)
        with json_list(out / CLASSES) as append:
            for label in range(len(predictor.classes)):
                append(records.of_class(label))
        with ExitStack() as files:
            append = files.enter_context(json_list(out / RESULTS))
            prelabel = labels and files.enter_context(
                prelabelling(out / PRELABELS, labels, predictor.classes)
            )
            run = _Run(
                predictor, out, predictor.threshold if min_score is None else min_score, prelabel or None
            )
            for are_videos, some in groupby(jobs, lambda job: is_video(job.path)):
                for job, result, pictures in (run.videos if are_videos else run.images)([*some]):
                    for record in records.of_image(job.path, result, pictures):
                        append(record)
    return run.failures


Saved = tuple[Job, Any, dict[str, str]]  # with the result, and the files of its pictures


class _Run:
    def __init__(
        self, predictor: Predictor, out: Path, threshold: float, prelabel: Callable[..., None] | None
    ) -> None:
        self.predictor, self.out, self.threshold, self.prelabel = predictor, out, threshold, prelabel
        self.threads = THREADS[predictor.device.type]
        self.failures: list[str] = []

    def images(self, jobs: Sequence[Job]) -> Iterator[Saved]:
        def read() -> Iterator[tuple[Job, np.ndarray]]:
            calls = ([job.path, self.predictor.image_kind] for job in jobs)
            for job, pixels in zip(
                Progress(jobs, "image"), _ahead(read_image, calls, self.threads), strict=True
            ):
                try:
                    yield job, pixels()
                except UserError as error:  # the reader's messages name the file already
                    self._skip(str(error))

        def predict() -> Iterator[tuple[Job, np.ndarray, Any]]:
            for job, pixels, result in self.predictor.predict_each(read()):
                if isinstance(result, UserError):
                    self._skip(f"{job.path}: {result}")
                    continue
                if self.prelabel:
                    is_usual = job.path.suffix.lower() in IMAGE_SUFFIXES
                    image = job.path if is_usual else as_picture(pixels)[..., ::-1]
                    self.prelabel(job.name, image, pixels.shape, result.shapes(self.threshold))
                yield job, pixels, result

        def save(job: Job, pixels: np.ndarray, result: Any) -> Saved:
            pictures = result.pictures(pixels, self.threshold)
            files = {kind: self._save(picture, kind, job.name) for kind, picture in pictures.items()}
            return job, result, files

        return (saved() for saved in _ahead(save, predict(), self.threads))

    def videos(self, jobs: Sequence[Job]) -> Iterator[Saved]:
        for job in jobs:
            try:
                yield from self._video(job)
            except UserError as error:
                self._skip(str(error))

    def _video(self, job: Job) -> Iterator[Saved]:
        def draw(frame: Any, pixels: np.ndarray, result: Any) -> tuple[Any, ...]:
            name = f"{job.name}/{frame.number:06d}"
            pictures = result.pictures(pixels, self.threshold)
            overlay = pictures.pop("overlay", None) or result.draw_over(pixels)
            files = {kind: self._save(picture, kind, name) for kind, picture in pictures.items()}
            return frame, name, result, overlay, files

        video, overlays = self.predictor.open_video(job.path), f"{OVERLAYS}/{job.name}.mp4"
        with video.writing(self._fresh(overlays)) as add:
            frames = Progress(self.predictor.predict_frames(video), "frame", total=video.length)
            for drawn in _ahead(draw, frames, self.threads):
                frame, name, result, overlay, files = drawn()
                add(overlay, frame.time)
                if self.prelabel:
                    self.prelabel(name, frame.image, frame.image.shape, result.shapes(self.threshold))
                yield job, result, dict(files, overlay=overlays)

    def _skip(self, reason: str) -> None:
        self.failures.append(printable(reason))
        print(f"Skipped: {self.failures[-1]}", file=sys.stderr)

    def _save(self, image: Image.Image, kind: str, name: str) -> str:
        if kind == "overlay":
            image.thumbnail((_LARGEST_JPEG_SIDE, _LARGEST_JPEG_SIDE))
            name, options = f"{OVERLAYS}/{name}.jpg", dict(quality=90, subsampling=0)
        else:
            name, options = f"{LABELS}/{name}.png", dict(compress_level=1)
        image.save(self._fresh(name), None, **options)
        return name

    def _fresh(self, name: str) -> Path:
        path = self.out / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # it may have been linked to from elsewhere since the last run
        return path


def _ahead(function: Callable[..., Any], calls: Iterable[Sequence[Any]], threads: int) -> Iterator[Callable]:
    """For each call, a function that gives its result. Threads run little ahead, since images are large."""
    if not threads:
        yield from (partial(function, *arguments) for arguments in calls)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Callable] = deque()
        try:
            for arguments in calls:
                running.append(pool.submit(function, *arguments).result)
                if len(running) > threads:
                    yield running.popleft()
        except UserError:  # what came before a video's fault is still good
            yield from running
            raise
        yield from running
