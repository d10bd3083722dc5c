"""Detections in COCO's results format, with the ids that the data set uses."""

import os
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from densevit.data.coco_file import CocoFile, read_coco
from densevit.data.pairing import normal
from densevit.evaluation.rle import encode_masks
from densevit.inference.predictor import Predictor
from densevit.inference.results import Detections

Id = int | str

_UNUSED_IN_COCO = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}  # its 80 categories have ids from 1 to 90


class CocoResults:
    """Takes ids from the config's annotation file where that is at hand, so that results score against it."""

    def __init__(self, predictor: Predictor, paths: Sequence[Path]) -> None:
        root = Path(predictor.dataset.get("data_root") or "")
        annotations = root / (predictor.dataset.get("ann_file") or "")
        file = read_coco(annotations) if annotations.suffix == ".json" and annotations.is_file() else None
        self.category_ids = _category_ids(predictor, file)
        self.image_ids = dict(zip(paths, _image_ids(paths, file), strict=True))

    def records(self, path: Path, found: Detections) -> list[dict[str, Any]]:
        records = []
        for label, score, (x1, y1, x2, y2) in zip(
            found.labels, found.scores, found.boxes.tolist(), strict=True
        ):
            records.append(
                dict(
                    image_id=self.image_ids[path],
                    file_name=os.fspath(path),
                    category_id=self.category_ids[label],
                    category_name=found.classes[label],
                    score=float(str(score)),  # the shortest spelling that keeps a float32
                    bbox=[round(value, 3) for value in (x1, y1, x2 - x1, y2 - y1)],
                )
            )
        for record, mask in zip(records, found.masks or (), strict=False):
            crop = torch.from_numpy(mask.crop)[None]
            (record["segmentation"],) = encode_masks(crop, corner=(mask.top, mask.left), size=mask.shape)
        return records


def _category_ids(predictor: Predictor, file: CocoFile | None) -> list[Id]:
    """The file's; else those of the training data; else COCO's, for its classes; else a count from 1."""
    from mmdet.datasets import CocoDataset

    classes = predictor.classes
    is_coco = tuple(name.replace("_", " ") for name in classes[:80]) == CocoDataset.METAINFO["classes"]
    numbers = (number for number in count(1) if not is_coco or number not in _UNUSED_IN_COCO)
    usual = predictor.naming.category_ids or [next(numbers) for _ in classes]
    listed = file.categories if file else {}
    if all(listed.get(name, known) == known for name, known in zip(classes, usual, strict=True)):
        return _completed(usual, listed.values())
    return _completed([listed.get(name) for name in classes], listed.values())


def _image_ids(paths: Sequence[Path], file: CocoFile | None) -> list[Id]:
    """The ids in the file; if it lists none of the images, the numbers that are their names, as in COCO."""
    listed: dict[str, Id | None] = {}
    for image in file.images if file else ():
        parts = image.file.split("/")
        for ending in ("/".join(parts[start:]) for start in range(len(parts))):
            listed[ending] = None if ending in listed else image.id

    def from_file(path: Path) -> Id | None:
        parts = normal(os.path.abspath(path)).split("/")
        endings = ("/".join(parts[start:]) for start in range(len(parts)))
        return next((listed[ending] for ending in endings if ending in listed), None)

    ids = [from_file(path) for path in paths]
    if not any(found is not None for found in ids):
        ids = [int(path.stem) if path.stem.isdecimal() else None for path in paths]
    return _completed(ids, listed.values())


def _completed(ids: Sequence[Id | None], reserved: Iterable[Id | None]) -> list[Id]:
    """Gives the gaps, and second claims to an id, numbers that nothing else has."""
    spare = count(max((found for found in (*ids, *reserved) if isinstance(found, int)), default=0) + 1)
    unique: dict[Id, None] = {}
    for found in ids:
        unique[next(spare) if found is None or found in unique else found] = None
    return list(unique)
