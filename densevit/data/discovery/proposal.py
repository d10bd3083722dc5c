"""Proposes the source of a folder, or completes the one that the user states."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from densevit.data.discovery.columns import class_attribute, text_columns
from densevit.data.discovery.content import are_alike, format_of_one, format_of_set
from densevit.data.discovery.inventory import by_kind, counted, lfs_pointers, unreadable_kinds
from densevit.data.discovery.links import find_links, find_named_links, is_preview
from densevit.data.discovery.questions import Question
from densevit.data.discovery.readings import Reading, choose, find_readings
from densevit.data.discovery.roles import spread
from densevit.data.discovery.set_links import find_set_links
from densevit.data.discovery.splits import find_lists, find_splits
from densevit.data.discovery.yolo_files import describe_yolo
from densevit.data.formats import SUFFIXES
from densevit.data.formats.text import form_of
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.sources.patterns import Pattern, files_in, literal, suffix_of
from densevit.data.sources.samples import pair_source
from densevit.data.sources.source import Source
from densevit.errors import UserError, unknown_name

MIN_SCORE = 0.3  # what `densevit predict` draws
_HELP = """densevit reads masks, COCO, YOLO, Pascal VOC, labelme, VIA, CVAT, and boxes in CSV or text files.
If the labels are among these files, say where with --images 'photos/{id}.jpg' --labels 'gt/{id}_mask.png'."""


class Stated(NamedTuple):
    """What the user says of the data. The fields are `init`'s flags."""

    images: Sequence[str] = ()
    labels: Sequence[str] = ()
    format: str | None = None
    splits: str | None = None


def propose(root: str, stated: Stated, dense: bool, remarks: list[str]) -> Source:
    """For a segmentor (`dense`) or a detector. Its splits are as published: see `settle_splits`."""
    format, is_stated, attribute = (stated.format or "").partition(":")
    if format and format not in SUFFIXES:
        raise unknown_name("--format", format, SUFFIXES)
    images, labels = ([_as_pattern(root, text) for text in side] for side in (stated.images, stated.labels))
    if images and labels:
        if len(images) != len(labels) and min(len(images), len(labels)) > 1:
            raise UserError(
                "Give --images and --labels the same number of patterns, or one of them a single one."
            )
        count = max(len(images), len(labels))
        images, labels = (side * (count // len(side)) for side in (images, labels))
        source = Source(format or _format_of(root, labels), images, labels)
    else:
        source = _discover(root, images, labels, format, dense)
    if source.format in ("via", "table"):
        attribute = attribute.lower().replace(" ", "_") if source.format == "table" else attribute
        source = replace(source, attribute=attribute if is_stated else class_attribute(root, source))
    if source.format == "text":
        source = replace(source, attribute=attribute.lower().replace(" ", "") or text_columns(root, source))
        form_of(source.attribute)
    source = replace(source, min_score=MIN_SCORE) if source.format == "results" else source
    samples = pair_source(root, source).samples
    if not any(sample.label for sample in samples):
        raise UserError(_unpaired(root, source))
    if pointers := lfs_pointers(root, [name for sample in spread(samples, 10) for name in sample[:2]]):
        raise UserError(f"{root} has {counted(files_in(root))}. {pointers[0]}")
    for pair in zip(source.images, source.labels, strict=True):
        remarks.append("Images {} have the labels {} ({}).".format(*pair, source.format))
    if source.min_score:
        remarks.append(f"Predictions with a score of {source.min_score} or more are the labels (min_score).")
    source = replace(source, splits=find_splits(samples, remarks))
    if source.format == "yolo":
        source = describe_yolo(root, source, samples, remarks)
    source = replace(source, lists=find_lists(root, source, samples, stated.splits))
    if places := {
        **{role: " ".join(starts) for role, starts in source.splits.items() if any(starts)},
        **source.lists,
    }:
        remarks.append(f"Splits: {'; '.join(f'{role} is in {place}' for role, place in places.items())}")
    return source


def _as_pattern(root: str, text: str) -> str:
    """A folder stands for the files in it, and a lone * for {id}."""
    text = os.path.expanduser(text.replace("\\", "/")).removeprefix(os.path.join(root, "")).removeprefix("./")
    if os.path.isdir(os.path.join(root, text)):
        return "{id}.*" if text in ("", ".") else f"{literal(text.rstrip('/'))}/{{id}}.*"
    return text if "{" in text else re.sub(r"(?<![.*])\*(?=[^/]*$)", "{id}", text, count=1)


def _format_of(root: str, labels: list[str]) -> str:
    files = [name for pattern in labels for name in Pattern(pattern).find(root)]
    found: Counter[str | None] = Counter()
    for path in (os.path.join(root, name) for name in spread(files, 30)):
        found[
            "masks" if suffix_of(path) in IMAGE_SUFFIXES else format_of_one(path) or format_of_set(path)
        ] += 1
    if format := next((name for name, _ in found.most_common() if name), None):
        return format
    if not files:
        raise UserError(
            f"--labels {labels[0]} matches no file. Patterns start in {root}, which has "
            f"{counted(files_in(root))}."
        )
    raise UserError(
        "\n".join(
            [
                f"Labels such as {files[0]} are in no format that is known.",
                *unreadable_kinds(root, files),
                _HELP,
            ]
        )
    )


def _unpaired(root: str, source: Source) -> str:
    lines = [f"No image pairs with a label. Patterns start in {root}, and fields of one name must be equal."]
    for flag, text, suffixes in (
        ("--images", source.images[0], IMAGE_SUFFIXES),
        ("--labels", source.labels[0], SUFFIXES[source.format]),
    ):
        found = Pattern(text).find(root, suffixes)
        example = next((f", such as {name} with {match.groupdict()}" for name, match in found.items()), "")
        lines.append(f"{flag} {text} matches {len(found):,} files{example}.")
    return "\n".join([*lines, *unreadable_kinds(root, files_in(root))])


def _discover(root: str, images: list[str], labels: list[str], format: str, dense: bool) -> Source:
    """With patterns for one side alone, only readings that fit them count."""
    files = files_in(root)
    obstacles: list[str] = []
    links = find_links(root, files) + find_set_links(root, files, obstacles)
    links = links or find_named_links(root, files)
    for side, patterns in enumerate((images, labels)):
        matching = {name for pattern in patterns for name in Pattern(pattern).find(root)}
        links = [link for link in links if not patterns or link.pairs[0][side] in matching]
    links = [link for link in links if format.replace("instances", "masks") in ("", link.format)]
    readings = choose(root, find_readings(links), dense)
    if not readings:
        found = f"It has {counted(files, 12)}." if files else "It is empty."
        lines = [
            f"Found no images with labels in {root}. {found}",
            *obstacles[:5],
            *unreadable_kinds(root, files),
        ]
        raise UserError("\n".join([*lines, _HELP]))
    sources = []
    for reading in readings[:20]:
        pairs = reading.patterns(files)
        sources.append(
            Source(format or reading.format, [pair[0] for pair in pairs], [pair[1] for pair in pairs])
        )
    options = [
        (_describe(root, reading), dict(images=source.images, labels=source.labels))
        for reading, source in zip(readings, sources, strict=False)
    ]
    if len(readings) > 1:
        raise Question(f"{root} can be read in {len(readings)} ways.", options)
    if _are_alike(root, readings[0]):
        used = {*readings[0].pairs, *readings[0].pairs.values()}
        known = used | {label for link in links for _, label in link.pairs}
        kinds = by_kind(path for path in files if path not in known and not is_preview(path))
        others = [path for paths in kinds.values() if len(paths) > len(used) / 8 + 1 for path in paths]
        if others:
            why = " ".join(
                [f"The labels may be among {counted(sorted(others))}.", *unreadable_kinds(root, others)]
            )
            raise Question(f"The only masks that pair with the images are nearly all alike. {why}", options)
    return sources[0]


def _are_alike(root: str, reading: Reading) -> bool:
    masks = spread(sorted(reading.pairs.values()), 6) if reading.format == "masks" else []
    return bool(masks) and are_alike([os.path.join(root, mask) for mask in masks])


def _describe(root: str, reading: Reading) -> str:
    image, label = min(reading.pairs.items())
    roles = f" ({', '.join(sorted(reading.roles - {''}))})" if reading.roles - {""} else ""
    caveat = (
        ". These masks are nearly all alike, so they are hardly labels" if _are_alike(root, reading) else ""
    )
    return (
        f"{len(reading.pairs):,} images{roles} with {reading.format}, such as {image} with {label}{caveat}:"
    )
