"""Predicts many files and writes the results. With a GPU, reading and writing run beside the model."""

import os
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
from densevit.inference.coco_results import CocoResults
from densevit.inference.outputs import CLASSES, LABELS, OVERLAYS, RESULTS, Job, claim, json_list
from densevit.inference.predictor import Predictor
from densevit.inference.results import Detections, Segmentation

# For reading, and as many for writing. The model alone keeps a CPU busy, and each thread holds an image.
THREADS = {"cpu": 0, "cuda": 3}
_LARGEST_JPEG_SIDE = 65500


def predict_files(predictor: Predictor, jobs: Sequence[Job], out: Path, min_score: float = 0.3) -> list[str]:
    """Writes the results to `out`, and returns why any image was skipped. `min_score` is for drawing."""
    coco = CocoResults(predictor, [job.path for job in jobs]) if predictor.task == "detection" else None
    failures = []
    threads = THREADS[predictor.device.type]

    def predict() -> Iterator[tuple[Job, np.ndarray, Any]]:
        readings = _ahead(read_image, ([job.path] for job in jobs), threads)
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
        record = dict(file_name=os.fspath(job.path))
        if isinstance(result, Detections):
            assert coco is not None
            _save_overlay(result.above(min_score).draw_over(pixels), out, job)
            return coco.records(job.path, result)
        if isinstance(result, Segmentation):
            labels = _save(result.label_image(), out, f"{LABELS}/{job.name}.png", compress_level=1)
            overlay = _save_overlay(result.draw_over(pixels), out, job)
            areas = [dict(label=k, name=result.classes[k], pixels=area) for k, area in result.areas.items()]
            return [dict(record, labels=labels, overlay=overlay, classes=areas)]
        top = zip(result.labels.tolist(), result.names, result.scores.tolist(), strict=True)
        return [dict(record, classes=[dict(label=k, name=name, score=round(p, 6)) for k, name, p in top])]

    try:
        claim(out)
        _write_classes(predictor, coco, out / CLASSES)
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


def _write_classes(predictor: Predictor, coco: CocoResults | None, path: Path) -> None:
    with json_list(path) as append:
        for label, (name, colour) in enumerate(zip(predictor.classes, predictor.naming.palette, strict=True)):
            ids = dict(category_id=coco.category_ids[label]) if coco else {}
            append(dict(label=label, name=name, colour=f"#{bytes(colour).hex()}", **ids))


def _save_overlay(picture: Image.Image, out: Path, job: Job) -> str:
    picture.thumbnail((_LARGEST_JPEG_SIDE, _LARGEST_JPEG_SIDE))
    return _save(picture, out, f"{OVERLAYS}/{job.name}.jpg", quality=90, subsampling=0)


def _save(image: Image.Image, out: Path, name: str, **options: Any) -> str:
    path = out / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # it may have been linked to from elsewhere since the last run
    image.save(path, **options)
    return name
