"""A reader for each format of objects. All give COCO's form, which `coco_file.clean` then checks."""

import csv
import os
from collections.abc import Callable, Collection, Sequence
from xml.etree.ElementTree import ParseError

from densevit.data.cache import once, stamp
from densevit.data.coco_file import MALFORMED, CocoFile, cached, clean, read_coco, reason
from densevit.data.findings import Findings
from densevit.data.formats.common import Labelled, Size, as_coco
from densevit.data.formats.cvat import read_cvat
from densevit.data.formats.instances import read_instances
from densevit.data.formats.labelme import read_labelme
from densevit.data.formats.results import read_results
from densevit.data.formats.table import read_boxes
from densevit.data.formats.text import read_text_boxes
from densevit.data.formats.via import read_via
from densevit.data.formats.voc import read_voc
from densevit.data.formats.yolo import read_yolo
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.sources.source import Source
from densevit.errors import UserError

SUFFIXES: dict[str, Collection[str]] = dict(
    masks=IMAGE_SUFFIXES,
    instances=IMAGE_SUFFIXES,
    yolo={".txt"},
    text={".txt"},
    voc={".xml"},
    labelme={".json"},
    coco={".json"},
    via={".json", ".csv"},
    cvat={".xml"},
    table={".csv", ".tsv"},
    results={".json"},
)
UNREADABLE = (*MALFORMED, IndexError, OSError, ParseError, csv.Error, UserError)
_READERS: dict[str, Callable[[str, Size, Source], Labelled]] = dict(
    yolo=read_yolo, text=read_text_boxes, voc=read_voc, labelme=read_labelme, instances=read_instances
)
_SET_READERS: dict[str, Callable[[str, Source], dict[str, Labelled]]] = dict(
    via=read_via, cvat=read_cvat, table=read_boxes, results=read_results
)


def read_set(path: str, source: Source) -> CocoFile:
    """A file that labels many images."""
    if source.format == "coco":
        return once(("coco", path), lambda: read_coco(path))

    def read() -> tuple:
        try:
            images = _SET_READERS[source.format](path, source)
        except UserError:
            raise
        except UNREADABLE as error:
            raise UserError(
                f"{path} is not in the format {source.format!r}: {reason(error)}. Mend or export it again."
            ) from error
        return clean(as_coco(list(images.items())), Findings())

    return cached(source.format, path, lambda: (stamp(path), source.attribute, source.min_score), read)


def read_each(root: str, source: Source, role: str, files: Sequence[tuple[str, Size]]) -> CocoFile:
    """Label files of one image each, given with the image's size. The result has an entry for each."""

    def read() -> tuple:
        findings, images = Findings(), []
        for name, size in files:
            found = Labelled([], size)
            try:
                found = _READERS[source.format](os.path.join(root, name), size, source) if name else found
            except UNREADABLE as error:
                findings.fault("Label files cannot be read. Mend or remove them.", f"{name}: {reason(error)}")
            images.append((name, found))
        return clean(as_coco(images, source.names), findings)

    def state() -> list:
        paths = [os.path.join(root, name) for name, _ in files if name]
        return [
            source.names,
            source.keypoints,
            source.attribute,
            list(files),
            [*map(stamp, filter(os.path.exists, paths))],
        ]

    return once(
        ("each", root, repr(source), role), lambda: cached(f"{source.format}-{role}", root, state, read)
    )
