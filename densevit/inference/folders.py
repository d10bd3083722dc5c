"""Predicts many files and writes the results. Reading and writing run beside the model."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from densevit.data.captions import printable
from densevit.data.images import read_image
from densevit.errors import UserError
from densevit.inference.coco_results import CocoResults
from densevit.inference.outputs import CLASSES, LABELS, OVERLAYS, RESULTS, Job, claim, json_list
from densevit.inference.predictor import Predictor
from densevit.inference.results import Detections, Segmentation

MOST_THREADS = 4
_LARGEST_JPEG_SIDE = 65500


def predict_files(predictor: Predictor, jobs: Sequence[Job], out: Path, min_score: float = 0.3) -> list[str]:
    """Writes the results to `out`, and returns why any image was skipped. `min_score` is for drawing."""
    coco = CocoResults(predictor, [job.path for job in jobs]) if predictor.task == "detection" else None
    failures = []
    console = Console(stderr=True)

    def predict(advance: Callable[[], None]) -> Iterator[tuple[Job, np.ndarray, Any]]:
        for job, reading in zip(jobs, _ahead(read_image, ([job.path] for job in jobs), threads), strict=True):
            try:
                pixels = reading.result()
                yield job, pixels, predictor.predict_pixels(pixels)
            except UserError as error:
                failures.append(printable(str(error) if reading.exception() else f"{job.path}: {error}"))
                console.out(f"Skipped: {failures[-1]}", highlight=False)
            advance()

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

    # A CPU is busy with the model; a GPU needs several threads to keep up with it.
    threads = min(MOST_THREADS, os.cpu_count() or 1) if predictor.device.type == "cuda" else 1
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console)
    try:
        claim(out)
        _write_classes(predictor, coco, out / CLASSES)
        with json_list(out / RESULTS) as append, progress:
            task = progress.add_task("Predicting", total=len(jobs))
            for saving in _ahead(save, predict(lambda: progress.advance(task)), threads):
                for record in saving.result():
                    append(record)
    except OSError as error:
        raise UserError(f"Could not write to {out} ({error}). Free space, or change --out.") from error
    return failures


def _ahead(function: Callable[..., Any], calls: Iterable[Sequence[Any]], threads: int) -> Iterator[Future]:
    """Runs the calls in threads, only as far ahead as keeps them busy: the images are large."""
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future] = deque()
        for arguments in calls:
            running.append(pool.submit(function, *arguments))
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
