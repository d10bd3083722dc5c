"""Predicts many files and writes the results. With a GPU, reading and writing run beside the model."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from densevit.console import Progress, printable
from densevit.data.images import read_image
from densevit.errors import UserError
from densevit.inference.outputs import CLASSES, LABELS, OVERLAYS, RESULTS, Job, claim, json_list
from densevit.inference.predictor import Predictor

# For reading, and as many for writing. The model alone keeps a CPU busy, and each thread holds an image.
THREADS = {"cpu": 0, "cuda": 3}
_LARGEST_JPEG_SIDE = 65500


def predict_files(
    predictor: Predictor, jobs: Sequence[Job], out: Path, min_score: float | None = None
) -> list[str]:
    """Writes the results to `out`, and returns why any image was skipped. `min_score` is for drawing."""
    records = predictor.task.records(predictor.naming, predictor.dataset, [job.path for job in jobs])
    failures = []
    threshold = predictor.threshold if min_score is None else min_score
    threads = THREADS[predictor.device.type]

    def predict() -> Iterator[tuple[Job, np.ndarray, Any]]:
        readings = _ahead(read_image, ([job.path, predictor.image_kind] for job in jobs), threads)
        for job, read in zip(Progress(jobs, "image"), readings, strict=True):
            culprit = ""  # the reader's messages name the file already
            try:
                pixels = read()
                culprit = f"{job.path}: "
                yield job, pixels, predictor.predict_pixels(pixels)
            except UserError as error:
                failures.append(printable(f"{culprit}{error}"))
                print(f"Skipped: {failures[-1]}", file=sys.stderr)

    def save(job: Job, pixels: np.ndarray, result: Any) -> list[dict[str, Any]]:
        pictures = result.pictures(pixels, threshold)
        files = {kind: _save(picture, kind, out, job) for kind, picture in pictures.items()}
        return records.of_image(job.path, result, files)

    try:
        claim(out)
        with json_list(out / CLASSES) as append:
            for label in range(len(predictor.classes)):
                append(records.of_class(label))
        with json_list(out / RESULTS) as append:
            for saving in _ahead(save, predict(), threads):
                for record in saving():
                    append(record)
    except OSError as error:
        raise UserError(f"Could not write to {out} ({error}). Free space, or change --out.") from error
    return failures


def _ahead(function: Callable[..., Any], calls: Iterable[Sequence[Any]], threads: int) -> Iterator[Callable]:
    """For each call, a function that gives its result. Threads run little ahead, since images are large."""
    if not threads:
        yield from (partial(function, *arguments) for arguments in calls)
        return
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Callable] = deque()
        for arguments in calls:
            running.append(pool.submit(function, *arguments).result)
            if len(running) > threads:
                yield running.popleft()
        yield from running


def _save(image: Image.Image, kind: str, out: Path, job: Job) -> str:
    if kind == "overlay":
        image.thumbnail((_LARGEST_JPEG_SIDE, _LARGEST_JPEG_SIDE))
        name, options = f"{OVERLAYS}/{job.name}.jpg", dict(quality=90, subsampling=0)
    else:
        name, options = f"{LABELS}/{job.name}.png", dict(compress_level=1)
    path = out / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may have been linked to from elsewhere since the last run
    image.save(path, None, **options)
    return name
