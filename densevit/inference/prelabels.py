"""Writes predictions as a data set, which labelling tools import and `densevit init` reads."""

import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple

import cv2
import numpy as np
import yaml
from PIL import Image

from densevit.data.images import IMAGE_SUFFIXES
from densevit.tasks.polygons import joined
from densevit.tasks.results import Shape


class Labelled(NamedTuple):
    image: Path  # the copy in the data set
    width: int
    height: int
    shapes: Sequence[Shape]


Add = Callable[[Labelled], None]


@contextmanager
def _coco(folder: Path, classes: Sequence[str]) -> Iterator[Add]:
    """The file is whole even after an interruption. The images' entries wait on the disk for their turn."""
    (folder / "annotations").mkdir()
    image_ids, ids = count(1), count(1)
    categories = [dict(id=label + 1, name=name, supercategory="") for label, name in enumerate(classes)]
    with (
        (folder / "annotations" / "instances_train.json").open("w") as file,
        TemporaryFile("w+", dir=folder) as images,
    ):

        def append(target: Any, entry: dict[str, Any]) -> None:
            target.write((",\n" if entry["id"] > 1 else "\n") + json.dumps(entry))

        def add(each: Labelled) -> None:
            image_id = next(image_ids)
            append(images, dict(id=image_id, file_name=each.image.name, width=each.width, height=each.height))
            for label, (x1, y1, x2, y2), polygons in each.shapes:
                box = [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)]
                area = sum(map(cv2.contourArea, polygons)) if polygons else round(box[2] * box[3], 2)
                form = dict(bbox=box, area=area, segmentation=[part.ravel().tolist() for part in polygons])
                append(file, dict(id=next(ids), image_id=image_id, category_id=label + 1, iscrowd=0, **form))

        file.write(
            f'{{"info": {{}}, "licenses": [], "categories": {json.dumps(categories)},\n"annotations": ['
        )
        try:
            yield add
        finally:
            file.write('\n],\n"images": [')
            images.seek(0)
            shutil.copyfileobj(images, file)
            file.write("\n]}\n")


@contextmanager
def _yolo(folder: Path, classes: Sequence[str]) -> Iterator[Add]:
    """Ultralytics needs the key `val`. It stays empty, since the training images would flatter the scores."""
    (labels := folder / "labels" / "train").mkdir(parents=True)
    settings = dict(train="images/train", val=None, names=dict(enumerate(classes)))
    (folder / "data.yaml").write_bytes(
        yaml.safe_dump(settings, encoding="utf-8", allow_unicode=True, sort_keys=False)
    )

    def add(each: Labelled) -> None:
        lines = []
        for label, box, polygons in each.shapes:
            corners = np.reshape(box, (2, 2))
            points = joined(polygons) if polygons else [corners.mean(0), corners[1] - corners[0]]
            shares = np.divide(points, (each.width, each.height)).ravel()
            lines.append(" ".join([str(label), *(f"{share:.6f}" for share in shares)]) + "\n")
        (labels / f"{each.image.stem}.txt").write_text("".join(lines))

    yield add


@contextmanager
def _labelme(folder: Path, classes: Sequence[str]) -> Iterator[Add]:
    def add(each: Labelled) -> None:
        shapes: list[dict[str, Any]] = [
            dict(label=classes[label], points=points.tolist(), group_id=number if polygons[1:] else None)
            | dict(shape_type="polygon" if polygons else "rectangle", flags={})
            for number, (label, box, polygons) in enumerate(each.shapes, 1)
            for points in polygons or [np.reshape(box, (2, 2)).round(2)]
        ]
        image = dict(
            imagePath=each.image.name, imageData=None, imageHeight=each.height, imageWidth=each.width
        )
        content: dict[str, Any] = dict(version="5.0.1", flags={}, shapes=shapes, **image)
        each.image.with_suffix(".json").write_text(json.dumps(content))

    yield add


# Each format's folder of images, and its writer.
FORMATS = {"coco": ("images/train", _coco), "yolo": ("images/train", _yolo), "labelme": ("", _labelme)}


@contextmanager
def prelabelling(
    folder: Path, format: str, classes: Sequence[str]
) -> Iterator[Callable[[str, Path | np.ndarray, Sequence[int], Sequence[Shape]], None]]:
    """Gives a function that adds an image, from its name, its file or pixels, its size and its shapes."""
    place, writer = FORMATS[format]
    (images := folder / place).mkdir(parents=True)
    with writer(folder, classes) as add:

        def add_image(
            name: str, image: Path | np.ndarray, size: Sequence[int], shapes: Sequence[Shape]
        ) -> None:
            # In one folder, since tools take the names of others for splits. Labels go by the stem.
            stems = (name.replace("/", "_") + tail for tail in chain([""], (f"-{n}" for n in count(2))))
            stem = next(s for s in stems if not any((images / (s + end)).exists() for end in IMAGE_SUFFIXES))
            if isinstance(image, Path):
                copy = shutil.copyfile(image, images / (stem + image.suffix.lower()))
            else:
                Image.fromarray(image).save(copy := images / f"{stem}.jpg", quality=95, subsampling=0)
            add(Labelled(copy, size[1], size[0], shapes))

        yield add_image
