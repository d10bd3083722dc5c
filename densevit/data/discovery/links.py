"""Finds which label files go with which folder of images, by their names and their content."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from densevit.data.discovery.content import Look, format_of_one, look_of
from densevit.data.discovery.roles import IMAGE_WORDS, LABEL_WORDS, shared_start, spread, words_of
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.sources.lists import ROLE_WORD, role_in
from densevit.data.text import composed

PREVIEW_WORDS = {"visualization", "visualisation", "viz", "vis", "overlay", "overlays", "preview", "previews"}
_TEXT_SUFFIXES = (".txt", ".xml", ".json")
_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SEPARATOR = re.compile(r"[-_. ]+")
_MOST_FOLDERS = 40  # of images, that one folder of labels is tried with
_LOOKED_AT = 5


class Affixes(NamedTuple):
    """What stands before and after the part that an image's stem shares with its label's."""

    image_start: str = ""
    image_end: str = ""
    label_start: str = ""
    label_end: str = ""

    def image_stem(self, label: str) -> str | None:
        if not label.startswith(self.label_start) or not label.endswith(self.label_end):
            return None
        return (
            self.image_start
            + label[len(self.label_start) : len(label) - len(self.label_end)]
            + self.image_end
        )


@dataclass
class Link:
    """Folders end in a slash, or are empty. A file that labels many images has no affixes."""

    format: str
    image_folder: str
    label_folder: str
    affixes: Affixes | None
    pairs: list[tuple[str, str]] = field(default_factory=list)  # image and label file
    look: Look = Look.PHOTO  # of the images

    @property
    def kinship(self) -> tuple[int, int, int]:
        """Greater where the paths have more in common."""
        shared = Counter(self.image_folder.split("/")) & Counter(self.label_folder.split("/"))
        same_role = _last_role(self.image_folder) == _last_role(self.label_folder)
        return same_role, shared.total(), -sum(map(bool, self.affixes or ()))


class Series(NamedTuple):
    """Label files in one folder, with names of one shape."""

    folder: str
    files: dict[str, str]  # by stem
    format: str
    look: Look


Stems = dict[str, list[str]]  # the paths of each stem


def is_preview(path: str) -> bool:
    return not PREVIEW_WORDS.isdisjoint(words_of(path))


def find_links(root: str, files: list[str]) -> list[Link]:
    pictures: dict[str, Stems] = defaultdict(lambda: defaultdict(list))
    groups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in files:
        start = path.rfind("/") + 1
        stem, dot, suffix = composed(path[start:]).rpartition(".")
        suffix = dot + suffix.lower()
        if suffix in IMAGE_SUFFIXES:
            pictures[path[:start]][stem].append(path)
        if suffix in IMAGE_SUFFIXES or suffix in _TEXT_SUFFIXES:
            groups[path[:start], suffix][stem] = path
    pictures = {folder: dict(stems) for folder, stems in pictures.items()}
    by_part = defaultdict(list)
    for folder in pictures:
        for part in set(folder.split("/")):
            by_part[part].append(folder)
    tried = [(s, folder) for s in _find_series(root, groups) for folder in _near(s.folder, by_part)]
    texts = {folder: "\n".join(["", *stems, ""]) for folder, stems in pictures.items()}
    learnt = [_learn_affixes(series, pictures[folder], texts[folder]) for series, folder in tried]
    # A sample can miss a small split, so what fits elsewhere is tried everywhere.
    usual = [Affixes(), *(each for each, _ in Counter(chain(*learnt)).most_common(8))]
    links: dict[tuple, Link] = {}
    for (series, folder), own in zip(tried, learnt, strict=True):
        for affixes in dict.fromkeys([*own, *usual]):
            for link in _links(root, series, folder, pictures[folder], affixes):
                key = (link.format, folder, series.folder, affixes, link.look)
                if links.setdefault(key, link) is not link:
                    links[key].pairs += link.pairs
    return _unrivalled(list(links.values()))


def _find_series(root: str, groups: dict[tuple[str, str], dict[str, str]]) -> Iterator[Series]:
    ends = {stem: _ends(stem) for files in groups.values() for stem in files}
    recurring = Counter(word for files in groups.values() for stem in files for word in set(ends[stem]))
    for (folder, suffix), files in groups.items():
        counts = Counter(word for stem in files for word in set(ends[stem]))
        common = {
            w for w, n in counts.items() if n > len(files) / 12 and recurring[w] > 1 and not w.isdecimal()
        }
        shapes: dict[tuple, dict[str, str]] = defaultdict(dict)
        for stem, path in files.items():
            shapes[*(word in common and word for word in ends[stem])][stem] = path
        for members in shapes.values():
            paths = [os.path.join(root, path) for path in members.values()]
            if suffix in IMAGE_SUFFIXES:
                # What its folder calls masks is offered even if it looks like photos, and is then refused.
                is_named = {*words_of(_leaf(folder))} - {"train", "val", "test"} in ({"masks"}, {"mask"})
                look = not is_preview(paths[0][len(root) :]) and look_of(spread(paths, _LOOKED_AT))
                if look or (look is Look.PHOTO and is_named):
                    yield Series(folder, members, "masks", look or Look.FLAT)
                continue
            found = Counter(map(format_of_one, spread(paths, 30)))
            # One odd line does not make a folder of other texts into labels.
            found["text"] *= found["text"] > found[None]
            if format := next((name for name, count in found.most_common() if name and count), None):
                yield Series(folder, members, format, Look.MASK)
            elif found[""] > found[None]:
                yield Series(folder, members, "yolo", Look.MASK)


def _ends(stem: str) -> tuple[str, str]:
    """Its first word and its last."""
    tokens, words = _TOKEN.findall(stem) or [""], _SEPARATOR.split(stem)
    return tokens[0], words[-1] if len(words) > 1 else tokens[-1]


def _last_role(folder: str) -> str:
    return next(filter(None, map(role_in, reversed(folder.split("/")))), "")


def _near(folder: str, by_part: dict[str, list[str]]) -> list[str]:
    """Folders of pictures that are not of another split; of many, those that share the rarest names."""
    found: dict[str, None] = {}
    for part in sorted(set(folder.split("/")), key=lambda part: (len(by_part.get(part, ())), part)):
        found |= dict.fromkeys(by_part.get(part, [])[: _MOST_FOLDERS - len(found)])
    role = _last_role(folder)
    return [
        other
        for other in found
        if not role or _last_role(other) in ("", role) or not _are_fellows(folder, other)
    ]


def _are_fellows(one: str, other: str) -> bool:
    """Whether the roles of two folders are their own, and not that of a folder above both."""
    shared = len(shared_start([one.split("/"), other.split("/")]))
    return all(ROLE_WORD.search("/".join(folder.split("/")[shared:])) for folder in (one, other))


def _cores(stem: str) -> list[tuple[int, int]]:
    """Where a stem can be cut, so as to lose a few words at its start and its end. The longest come first."""
    tokens = [match.span() for match in _TOKEN.finditer(stem)]
    starts, ends = {0, *(span[0] for span in tokens[:4])}, {len(stem), *(span[1] for span in tokens[-5:])}
    return sorted(((a, b) for a in starts for b in ends if a < b), key=lambda span: (span[0] - span[1], span))


def _learn_affixes(series: Series, stems: Stems, text: str) -> list[Affixes]:
    """Those under which the most labels of a sample meet an image, of each kind that there is."""
    probes = spread(list(series.files), 30)
    candidates: dict[Affixes, None] = {}
    for label in spread(probes, 3):
        for start, end in _cores(label):
            core, at = label[start:end], -1
            for _ in range(8):
                if (at := text.find(core, at + 1)) < 0:
                    break
                before = text[text.rfind("\n", 0, at) + 1 : at]
                after = text[at + len(core) : text.find("\n", at + len(core))]
                image = before + core + after
                if (len(before), len(before) + len(core)) in _cores(image):
                    candidates[Affixes(before, after, label[:start], label[end:])] = None

    def hits(affixes: Affixes) -> int:
        found = (stems.get(affixes.image_stem(label) or "", ()) for label in probes)
        return sum(
            any(path != series.files[p] for path in paths) for p, paths in zip(probes, found, strict=True)
        )

    # Numbers in an affix would pair the label of one image with another.
    sound = {each: count for each in candidates if not _differ_in_numbers(each) and (count := hits(each))}
    if not sound:
        return []
    best = max(sound, key=lambda each: (sound[each], -len(each.image_start + each.image_end)))
    rivals = [each for each in sound if sound[each] >= 0.9 * sound[best] and each[2:] == best[2:]]
    return [best, *rivals] if any(best[:2]) else [best]


def _differ_in_numbers(affixes: Affixes) -> bool:
    """The name of a tile may hold the suffix of the file that it was cut from."""
    shapes = [re.sub(r"(?i)\d+|jpe?g|png|tiff?|bmp", "0", affix) for affix in affixes]
    numbers = [re.findall(r"\d+", affix) for affix in affixes]
    if "0".join(shapes[:2]) == "0".join(shapes[2:]) and shapes[0] != shapes[2]:
        return True  # names of one shape, whose shared part would be another number in each
    return any(shapes[n] == shapes[n + 2] and numbers[n] != numbers[n + 2] for n in (0, 1))


def _links(root: str, series: Series, folder: str, stems: Stems, affixes: Affixes) -> Iterator[Link]:
    by_suffix = defaultdict(list)
    if len(stems) < len(series.files) and not any(affixes):
        labels = [stem for stem in stems if stem in series.files]
    else:
        labels = list(series.files)
    for stem in labels:
        for image in stems.get(affixes.image_stem(stem) or "", ()):
            if image != series.files[stem]:
                by_suffix[image.rpartition(".")[2].lower()].append((image, series.files[stem]))
    if any(affixes) and sum(map(len, by_suffix.values())) < min(len(series.files), len(stems)) / 4:
        return
    for pairs in by_suffix.values():
        image, label = pairs[0]
        if is_preview(image) and not is_preview(label):
            continue
        look = look_of([os.path.join(root, image) for image, _ in spread(pairs, _LOOKED_AT)])
        only_image, only_label = (
            set(words_of(a)) - set(words_of(b)) for a, b in ((image, label), (label, image))
        )
        if only_image & LABEL_WORDS and look:
            continue
        is_named = bool(only_image & IMAGE_WORDS) or (look < Look.MASK and bool(only_label & LABEL_WORDS))
        if look < series.look or is_named or series.format != "masks":
            yield Link(series.format, folder, series.folder, affixes, pairs, look)


def _unrivalled(links: list[Link]) -> list[Link]:
    """Drops links to pictures that are themselves labels, and those that cross between scenes or splits."""
    labels = {label for link in links if link.look == Look.PHOTO for _, label in link.pairs}
    links = [link for link in links if not link.look or link.pairs[0][0] not in labels]
    of_image, of_label = defaultdict(list), defaultdict(list)
    for link in links:
        for image, label in link.pairs:
            of_image[image].append(link)
            of_label[label].append(link)
    kinship = {id(link): link.kinship for link in links}

    def is_rivalled(link: Link, image: str, label: str) -> bool:
        if any(other.look < link.look for other in of_label[label]):
            return True
        better = [other for other in of_label[label] if kinship[id(other)] > kinship[id(link)]]
        return bool(better) and (
            any(kinship[id(other)] > kinship[id(link)] for other in of_image[image])
            or any(_leaf(other.image_folder) == _leaf(link.image_folder) for other in better)
            or (link.format != "masks" and any(_depth(other) > _depth(link) for other in better))
            or bool(link.affixes and link.affixes.image_start and link.affixes.label_start)
        )

    return [
        link
        for link in links
        if 2 * sum(is_rivalled(link, *p) for p in spread(link.pairs, 9)) < min(9, len(link.pairs))
    ]


def _depth(link: Link) -> int:
    """Of the folder that holds both the images and the labels."""
    return len(shared_start([link.image_folder.split("/"), link.label_folder.split("/")]))


def _leaf(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def find_named_links(root: str, files: list[str]) -> list[Link]:
    """Where each sample has a folder of its own, with the same names in each, as img.png and label.png."""
    by_name = defaultdict(list)
    for path in files:
        folder, _, name = path.rpartition("/")
        if folder and os.path.splitext(name)[1].lower() in IMAGE_SUFFIXES and not is_preview(name):
            by_name[name].append(folder)
    usual = sorted(by_name, key=lambda name: -len(by_name[name]))[:8]
    usual = [name for name in usual if len(by_name[name]) > 1]
    looks = {n: look_of([f"{root}/{folder}/{n}" for folder in spread(by_name[n], _LOOKED_AT)]) for n in usual}
    return [
        Link(
            "masks",
            f"{folder}/",
            f"{folder}/",
            Affixes("", image, "", label),
            [(f"{folder}/{image}", f"{folder}/{label}")],
        )
        for image in usual
        for label in usual
        if looks[image] == Look.PHOTO != looks[label]
        for folder in sorted(set(by_name[image]) & set(by_name[label]))
    ]
