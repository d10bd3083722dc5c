"""Detections in COCO's results format, with the ids that the data set uses."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from densevit.checkpoints.detr import UNUSED_COCO_IDS
from densevit.console import say
from densevit.data.coco_file import CocoFile, read_coco
from densevit.data.pairing import endings
from densevit.data.sources.patterns import Pattern
from densevit.data.sources.source import Source
from densevit.data.text import composed
from densevit.evaluation.rle import encode_masks
from densevit.tasks.detection.detections import Detections
from densevit.tasks.results import Naming, Records

Id = int | str


class CocoResults(Records):
    """Takes ids from the config's annotation file where that is at hand, so that results score against it."""

    def __init__(self, naming: Naming, dataset: Mapping[str, Any], paths: Sequence[Path]) -> None:
        super().__init__(naming, dataset, paths)
        root = Path(dataset.get("data_root") or "")
        annotations = root / (dataset.get("ann_file") or _file_of_split(dataset))
        file = (
            read_coco(annotations)
            if annotations.suffix.lower() == ".json" and annotations.is_file()
            else None
        )
        self.category_ids = _category_ids(naming, file)
        self.image_ids = dict(zip(paths, _image_ids(paths, file), strict=True))
        self.frame_ids = _spare(
            [*self.image_ids.values(), *(image.id for image in (file.images if file else ()))]
        )

    def of_class(self, label: int) -> dict[str, Any]:
        return dict(super().of_class(label), category_id=self.category_ids[label])

    def of_image(self, path: Path, found: Detections, pictures: Mapping[str, str]) -> list[dict[str, Any]]:
        records, image_id = [], self.image_ids[path] if found.frame is None else next(self.frame_ids)
        for label, score, (x1, y1, x2, y2) in zip(
            found.labels, found.scores, found.boxes.tolist(), strict=True
        ):
            records.append(
                dict(
                    image_id=image_id,
                    **self.origin(path, found),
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


def _file_of_split(dataset: Mapping[str, Any]) -> str:
    """The COCO file of a source that labels the data set's split, if just one does."""
    if not dataset.get("source") or (source := Source.of(dataset["source"])).format != "coco":
        return ""
    starts = tuple(source.splits.get(dataset.get("split", "")) or source.splits.get("train", ()))
    pairs = zip(source.images, source.labels, strict=True)
    files = {pair[1] for pair in pairs if len(source.labels) == 1 or any(p.startswith(starts) for p in pair)}
    return (Pattern(*files).file or "") if len(files) == 1 else ""


def _category_ids(naming: Naming, file: CocoFile | None) -> list[Id]:
    """The file's; else those of the training data; else COCO's, for its classes; else a count from 1."""
    from mmdet.datasets import CocoDataset

    classes = [_spelling(name) for name in naming.classes]
    is_coco = tuple(name.replace("_", " ") for name in classes[:80]) == CocoDataset.METAINFO["classes"]
    numbers = (number for number in count(1) if not is_coco or number not in UNUSED_COCO_IDS)
    usual = naming.category_ids or [next(numbers) for _ in classes]
    listed = {_spelling(name): known for name, known in file.categories.items()} if file else {}
    if all(listed.get(name, known) == known for name, known in zip(classes, usual, strict=True)):
        return _completed(usual, listed.values())
    return _completed([listed.get(name) for name in classes], listed.values())


def _image_ids(paths: Sequence[Path], file: CocoFile | None) -> list[Id]:
    """The file's; else the number that is an image's name, as in COCO, unless the file uses that."""
    images = file.images if file else []
    reserved = {image.id for image in images}
    listed: dict[str, Id | None] = {}
    for image in images:
        listed |= {ending: None if ending in listed else image.id for ending in endings(image.file)}
    ids = [next((listed[end] for end in endings(path.absolute()) if end in listed), None) for path in paths]
    if file:
        known = len(ids) - ids.count(None)
        say(f"Ids follow the config's annotation file, which lists {known} of {len(ids)} images.")
    for index, path in enumerate(paths):
        if ids[index] is None and path.stem.isdecimal() and int(path.stem) not in reserved:
            ids[index] = int(path.stem)
    return _completed(ids, reserved)


def _spelling(name: str) -> str:
    return " ".join(composed(name).split())


def _spare(taken: Iterable[Id | None]) -> Iterator[int]:
    return count(max((found for found in taken if isinstance(found, int)), default=0) + 1)


def _completed(ids: Sequence[Id | None], reserved: Iterable[Id | None]) -> list[Id]:
    """Gives the gaps, and second claims to an id, numbers that nothing else has."""
    spare = _spare([*ids, *reserved])
    unique: dict[Id, None] = {}
    for found in ids:
        unique[next(spare) if found is None or found in unique else found] = None
    return list(unique)
