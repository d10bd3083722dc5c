"""The results.json of `densevit predict`, for a detector."""

from densevit.data.formats.common import Labelled
from densevit.data.sources.source import Source
from densevit.data.text import read_json


def read_results(path: str, source: Source) -> dict[str, Labelled]:
    images: dict[str, Labelled] = {}
    for found in read_json(path):
        objects = images.setdefault(found["file_name"], Labelled([])).objects
        if found["score"] >= source.min_score:
            mask = found.get("segmentation")
            objects.append(dict(name=found["category_name"], bbox=found["bbox"], segmentation=mask))
    return images
