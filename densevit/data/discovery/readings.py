"""Joins links into the readings of a folder, and writes each as patterns."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from densevit.data.discovery.content import are_equivalent
from densevit.data.discovery.links import Link
from densevit.data.discovery.roles import LABEL_WORDS, blanked, roles_of, shared_start, spread, words_of
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.masks import LOSSY_SUFFIXES
from densevit.data.sources.lists import role_in
from densevit.data.sources.patterns import literal, suffix_of

# Of several sets of masks for one set of images, those with these words are the lesser.
_DERIVED_WORDS = {
    "color",
    "colour",
    "colored",
    "coloured",
    "rgb",
    "pred",
    "preds",
    "predict",
    "predicted",
    "prediction",
    "predictions",
}
INSTANCE_WORDS = {"instance", "instances", "inst", "object"}
_STRAY = 0.05  # of the largest reading's images: up to that, another is taken for examples


@dataclass(eq=False)
class Reading:
    """One way to pair images with labels."""

    links: list[Link]

    @property
    def format(self) -> str:
        return self.links[0].format

    @cached_property
    def pairs(self) -> dict[str, str]:
        return {image: label for link in self.links for image, label in link.pairs}

    @cached_property
    def roles(self) -> set[str]:
        """With "" if some images have none."""
        places = [
            (link.image_folder, link.label_folder if link.affixes else link.pairs[0][1])
            for link in self.links
        ]
        found = roles_of(path for pair in places for path in pair)
        return {(found.get(labels) or found.get(images) or ("",))[0] for images, labels in places}

    @cached_property
    def words(self) -> set[str]:
        """Those that set a label's path apart from its image's."""
        image, label = self.links[0].pairs[0]
        return set(words_of(label)) - set(words_of(image))

    def covers(self, other: "Reading") -> bool:
        return len(other.pairs.keys() & self.pairs.keys()) >= 0.9 * len(other.pairs)

    def patterns(self, files: list[str]) -> list[tuple[str, str]]:
        families = defaultdict(list)
        for link in self.links:
            families[_family(link)].append(link)
        suffixes = defaultdict(set)
        for path in files:
            suffixes[path[: path.rfind("/") + 1]].add(suffix_of(path))
        return list(dict.fromkeys(pair for links in families.values() for pair in _patterns(links, suffixes)))


def _parts(link: Link) -> tuple[list[str], list[str], list[str], list[str]]:
    """The folders that lead to both, those of the images alone, of the labels alone, and those below both."""
    images, labels = link.image_folder.split("/")[:-1], link.label_folder.split("/")[:-1]
    above = shared_start([images, labels])
    images, labels = images[len(above) :], labels[len(above) :]
    depth = len(shared_start([images[::-1], labels[::-1]]))
    return above, images[: len(images) - depth], labels[: len(labels) - depth], images[len(images) - depth :]


def _family(link: Link) -> tuple:
    """What the links of all splits and scenes of one data set share."""
    above, images, labels, _ = _parts(link)
    if not link.affixes:
        name = link.pairs[0][1]
        return link.format, blanked(os.path.basename(name)), name.count("/"), blanked("/".join(images))
    # A scene's folders may repeat its number, as in group7/7_photos.
    numbers = {*re.findall(r"\d+", "/".join(above))}
    folders = (
        re.sub(r"\d+", lambda n: "" if n[0] in numbers else n[0], blanked("/".join(side)))
        for side in (images, labels)
    )
    return link.format, *folders, len(above), *map(blanked, link.affixes)


def find_readings(links: list[Link]) -> list[Reading]:
    """The largest comes first."""
    families = defaultdict(list)
    for link in links:
        families[_family(link)].append(link)
    readings: list[Reading] = []
    for family in sorted(map(Reading, families.values()), key=lambda reading: -len(reading.pairs)):
        fitting = [index for index, reading in enumerate(readings[:50]) if _complete(reading, family)]
        for index in fitting:
            readings[index] = Reading(readings[index].links + family.links)
        readings += [] if fitting else [family]
    return [each for reading in readings for each in (*_by_place(reading), reading)]


def _complete(reading: Reading, family: Reading) -> bool:
    """Whether a family has other images, in the same folders or of other splits."""
    if reading.format != family.format or not reading.pairs.keys().isdisjoint(family.pairs):
        return False
    if not set(reading.pairs.values()).isdisjoint(family.pairs.values()):
        return False
    folders = [
        {(k.image_folder, k.label_folder) for k in each.links if k.affixes} for each in (reading, family)
    ]
    if folders[1] and folders[1] <= folders[0]:
        return True
    if all(images == labels for images, labels in folders[0] | folders[1]) and folders[1]:
        # Labels beside their images may lie at any depth. A lone pair of pictures is rather a figure.
        is_figure = family.format == "masks" and len(family.pairs) <= _STRAY * len(reading.pairs)
        if reading.links[0].affixes == family.links[0].affixes and not is_figure:
            return True
    if _place(reading.links[0]) != _place(family.links[0]) or (reading.words ^ family.words) & _DERIVED_WORDS:
        return False
    roles = Reading(reading.links + family.links).roles
    return not reading.roles & family.roles and ("" not in roles or "train" not in roles) and len(roles) > 1


def _place(link: Link) -> list[str]:
    """The folder that holds its split."""
    return [part for part in _parts(link)[0] if not role_in(part)]


def _by_place(reading: Reading) -> list[Reading]:
    """Folders that each have splits of their own may be versions or folds of one set."""
    places = defaultdict(list)
    for link in reading.links:
        places[*_place(link)].append(link)
    # Scenes inside the splits are no such folders.
    found = [Reading(links) for links in places.values()]
    inside = any(role_in(part) for link in reading.links for part in _parts(link)[0][:-1])
    whole = [each for each in found if len(each.roles - {""}) > 1]
    return whole if len(whole) > 1 and not inside else []


def choose(root: str, readings: list[Reading], dense: bool) -> list[Reading]:
    """Those that no other is plainly better than, for a segmentor (`dense`) or a detector."""

    def beats(one: Reading, other: Reading) -> bool:
        if len(other.pairs) <= _STRAY * len(one.pairs) and not other.roles - one.roles - {""}:
            return True
        if (one.format == "masks") != (other.format == "masks"):
            # JPEG keeps the labels of two classes only, so such masks may be mere pictures of the shapes.
            if dense and any(
                each.links[0].pairs[0][1].lower().endswith(LOSSY_SUFFIXES) for each in (one, other)
            ):
                return False
            return (one.format == "masks") == dense and len(one.pairs) >= len(other.pairs) / 2
        if not one.covers(other):
            return False
        if (one.format == "table") != (other.format == "table"):  # scripts make tables from other labels
            return other.format == "table"
        if one.format != "masks":  # a file for all images, beside one for each split
            return one.format == other.format and {"train", "val"} <= one.roles and other.roles == {""}
        if rank(one) != rank(other):
            return rank(one) > rank(other)
        return tie_break(one) > tie_break(other) and are_equivalent(
            [
                (os.path.join(root, one.pairs[image]), os.path.join(root, other.pairs[image]))
                for image in spread(sorted(other.pairs.keys() & one.pairs.keys()), 12)
            ]
        )

    def rank(reading: Reading) -> tuple:
        is_cityscapes_map = {"train", "ids"} <= set(words_of(os.path.basename(reading.links[0].pairs[0][1])))
        return (
            bool(reading.words & INSTANCE_WORDS) != dense,
            not reading.words & _DERIVED_WORDS,
            not is_cityscapes_map,
        )

    def tie_break(reading: Reading) -> tuple:
        return len(reading.pairs), bool(reading.words & LABEL_WORDS), -readings.index(reading)

    return [
        other for other in readings if not any(beats(one, other) for one in readings[:50] if one is not other)
    ]


def _patterns(links: list[Link], suffixes: dict[str, set[str]]) -> list[tuple[str, str]]:
    if not links[0].affixes:
        return [(f"{literal(link.image_folder)}{{id}}.*", literal(link.pairs[0][1])) for link in links]
    parts = [_parts(link) for link in links]
    is_named = links[0].pairs[0][0] == links[0].image_folder + links[0].affixes.image_end
    if is_named:  # a folder for each sample
        above = [*map(literal, shared_start([each[0] for each in parts]))]
    else:
        columns = [set(column) for column in zip(*(each[0] for each in parts), strict=True)]
        fields = ["split" if all(map(role_in, column)) else "scene" for column in columns]
        above = [
            literal(*column) if len(column) == 1 else f"{{{name}{n + 1 if name in fields[:n] else ''}}}"
            for n, (column, name) in enumerate(zip(columns, fields, strict=True))
        ]
    is_deep = any(each[3] for each in parts)
    image_suffix, label_suffix = (_suffix(links, side, suffixes) for side in (0, 1))
    found = []
    for link, (_, images, labels, _) in zip(links, parts, strict=True):
        assert link.affixes
        start = "**/" if is_deep and (link.affixes.image_start or link.affixes.label_start) else ""
        names = [f"{start}{literal(link.affixes[n])}{{id}}{literal(link.affixes[n + 1])}" for n in (0, 2)]
        if is_named:
            names, image_suffix, label_suffix = [f"{{id}}/{literal(link.affixes[n])}" for n in (1, 3)], "", ""
        found.append(
            (
                "/".join([*above, *map(literal, images), names[0] + image_suffix]),
                "/".join([*above, *map(literal, labels), names[1] + label_suffix]),
            )
        )
    return found


def _suffix(links: list[Link], side: int, suffixes: dict[str, set[str]]) -> str:
    """Any suffix does for images, unless other pictures lie among them."""
    used = {suffix_of(pair[side]) for link in links for pair in link.pairs}
    others = {suffix for link in links for suffix in suffixes[link.image_folder]} - used
    return literal(*used) if len(used) == 1 and (side or others & IMAGE_SUFFIXES) else ".*"
