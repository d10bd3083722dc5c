"""Works out a source's splits from its folders and lists."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path

from densevit.data.discovery.questions import Question
from densevit.data.discovery.roles import roles_of, words_of
from densevit.data.findings import listing
from densevit.data.sources.division import read_part
from densevit.data.sources.lists import ROLE_WORD, ListReader, read_rows, role_in
from densevit.data.sources.patterns import Pattern, files_in, literal, suffix_of
from densevit.data.sources.samples import Pairing, Sample
from densevit.data.sources.source import ROLES, Source
from densevit.errors import UserError

HELD_OUT = 0.2
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".json", ".yaml", ".yml")
_LIST_WORD = re.compile(rf"(?>{ROLE_WORD.pattern})(?=set|list|[^a-z])(?![-_]?(val|test))")  # not trainval.txt
_TABLE = re.compile(r"split|fold|partition|^meta(data)?\.csv|^data(set)?\.csv", re.IGNORECASE)
_PREFIX = re.compile(rf"{ROLE_WORD.pattern}[A-Z]?(?=[-_ .\d])")


def find_splits(samples: list[Sample], remarks: list[str]) -> dict[str, list[str]]:
    """How the paths of each role begin."""
    places = {(_folder(s.image), s.label if s.entry else _folder(s.label)) for s in samples if s.label}
    # A file that labels many images says their split; otherwise the images' own folder does.
    of_images, of_labels = (roles_of(place[side] for place in places) for side in (0, 1))
    found: dict[str, set[str]] = defaultdict(set)
    unnamed = set()
    by_labels = len({role for role, _ in of_labels.values()}) > len({role for role, _ in of_images.values()})
    for images, labels in places:
        options = [of_images.get(images), of_labels.get(labels)]
        if named := next(filter(None, options[::-1] if by_labels else options), None):
            found[named[0]].add(named[1])
        else:
            unnamed.add(images)
    if len(found) + bool(unnamed) < 2 or set(found) == {"train"}:  # a lone train may be a place or a class
        if found and "train" not in found:
            remarks.append(f"Only the {next(iter(found))} split has labels, so it is the one that trains.")
        return _by_names(samples) or dict(train=[""])
    if unnamed and "train" in found:
        remarks.append(
            f"Not used, as their names give no split: {listing(sorted(f or '.' for f in unnamed))}"
        )
    elif "train" not in found:
        found["train"] = {""} if unnamed else found.pop("val")
    return {role: sorted(found[role]) for role in ROLES if role in found}


def _folder(path: str) -> str:
    return path[: path.rfind("/") + 1]


def _by_names(samples: list[Sample]) -> dict[str, list[str]] | None:
    """As train_1.png and testA_1.png in one folder."""
    found = defaultdict(set)
    for image in (sample.image for sample in samples if sample.label):
        if not (start := _PREFIX.match(os.path.basename(image))):
            return None
        found[role_in(start[0])].add(_folder(image) + start[0])
    return {role: sorted(found[role]) for role in ROLES if role in found} if "train" in found else None


def find_lists(root: str, source: Source, samples: list[Sample], stated: str | None) -> dict[str, str]:
    """The files that name each role's images. `stated` is their pattern, or the one file of all splits."""
    if "val" in source.splits and not stated:
        return {}
    labels = {sample.label for sample in samples}
    reader = cache(lambda: ListReader(samples))
    families: dict[str, dict[str, tuple[str, frozenset[int]]]] = defaultdict(dict)
    for path in Pattern(stated).find(root) if stated else files_in(root):
        if suffix_of(path) not in _LIST_SUFFIXES or (path in labels and source.format != "table"):
            continue
        name = os.path.basename(path)
        word = None if path in labels else _LIST_WORD.search(name)  # a table may have a column of splits
        if not (stated or word or path in labels or _TABLE.search(name)):
            continue
        try:
            table = read_rows(Path(root, path))
        except UserError:
            if stated or re.fullmatch(rf"{ROLE_WORD.pattern}\.txt", name):
                raise  # going on would lose a split
            continue
        family = literal(path)
        if word and "" in table:
            family = literal(_folder(path) + name[: word.start()]) + "{split}" + literal(name[word.end() :])
            table = {role_in(word[0]): table[""]}
        for role in filter(table.get, ROLES):
            found, unknown = reader().find(table[role])
            if len(found) > len(unknown) / 4:
                families[stated or family][role] = path, frozenset(found)
    if stated and not families:
        raise UserError(
            f"--splits {stated} matches no file in {root} that names its images. "
            "Write it as 'lists/{split}.txt'."
        )

    def merit(family: str) -> tuple:
        is_for_masks = "segmentation" in words_of(family)
        is_plain = os.path.basename(family).startswith("{split}.")
        return (
            "train" in families[family],
            is_plain,
            is_for_masks == (source.format in ("masks", "instances")) or "ImageSets" not in family,
            len(families[family]),
        )

    # Without a list for training, one of most images is no split.
    fitting = [
        f
        for f, lists in families.items()
        if stated or "train" in lists or sum(len(s) for _, s in lists.values()) < 0.6 * len(samples)
    ]
    fitting = [family for family in fitting if stated or len(source.splits) < 2 or "val" in families[family]]
    sizes = {family: sum(len(own) for _, own in families[family].values()) for family in fitting}
    fitting = [family for family in fitting if sizes[family] > max(sizes.values()) / 20]  # not a demo's list
    top = max(map(merit, fitting), default=None)
    best = [family for family in fitting if merit(family) == top]
    if len({frozenset((role, own) for role, (_, own) in families[family].items()) for family in best}) > 1:
        counts = [", ".join(f"{len(own):,} {role}" for role, (_, own) in families[f].items()) for f in best]
        options = [(count, dict(splits=family)) for count, family in zip(counts, best, strict=True)]
        raise Question("Several sets of lists could give the splits.", options)
    chosen = families[best[0]] if best else {}
    return {role: chosen[role][0] for role in ROLES if role in chosen}


def settle_splits(root: str, source: Source, pairing: Pairing, remarks: list[str]) -> Source:
    """Drops a split that only repeats another, and holds out a part where none is left to validate."""
    for role in ("test", "val"):
        if role not in source.roles:
            continue
        train, own = (read_part(root, source, pairing, name) for name in ("train", role))
        if not own.samples or (role == "test" and len(train.samples) < len(train.left_out)):
            why = (
                "only repeats images of another" if own.samples or own.left_out else "has no labelled images"
            )
            remarks.append(f"The {role} split {why}, so it is not used.")
            source = source.without(role)
    if "val" not in source.roles:
        source = replace(source, holdout=HELD_OUT)
        remarks.append(
            "The data has no validation split, so about a fifth of the training images is held out. Copies "
            "and near-identical images stay together."
        )
    return source
