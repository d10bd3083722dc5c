"""Works out a source's splits from its folders and lists."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from densevit.data.discovery.questions import Question
from densevit.data.discovery.roles import ROLE_WORD, role_in, roles_of, words_of
from densevit.data.findings import listing
from densevit.data.sources.division import read_part
from densevit.data.sources.lists import ListReader
from densevit.data.sources.patterns import Pattern, files_in, literal, suffix_of
from densevit.data.sources.samples import Pairing, Sample
from densevit.data.sources.source import ROLES, Source
from densevit.errors import UserError

HELD_OUT = 0.2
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
    if len(found) + bool(unnamed) < 2:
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
    """The files that name each role's images. `stated` is their pattern, with {split}."""
    if stated:
        files = Pattern(stated).find(root) if "{split}" in stated else {}
        lists = {
            role_in(match["split"]): name
            for name, match in files.items()
            if ROLE_WORD.fullmatch(match["split"])
        }
        if not lists:
            raise UserError(
                f"--splits {stated} matches no file in {root}. Write it as 'lists/{{split}}.txt'."
            )
        return lists
    if "val" in source.splits:
        return {}
    labels, reader = {sample.label for sample in samples}, None
    families: dict[str, dict[str, tuple[str, frozenset[int]]]] = defaultdict(dict)
    for path in files_in(root):
        name = os.path.basename(path)
        if (
            suffix_of(path) not in (".txt", ".csv", ".lst")
            or path in labels
            or not (word := ROLE_WORD.search(name))
        ):
            continue
        if name[word.end() :][:1].islower() and name[word.end() : word.end() + 3] not in ("set", "lis"):
            continue  # as trainval.txt
        reader = reader or ListReader(samples)
        with suppress(UserError):
            found, unknown = reader.read(Path(root, path))
            # A table with a row for each object names most images many times.
            if len(found) > len(unknown) and len(set(found)) > len(found) / 2:
                family = (
                    literal(_folder(path) + name[: word.start()]) + "{split}" + literal(name[word.end() :])
                )
                families[family][role_in(name)] = path, frozenset(found)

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
        if "train" in lists or sum(len(s) for _, s in lists.values()) < 0.6 * len(samples)
    ]
    best = [family for family in fitting if merit(family) == max(map(merit, fitting))]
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
            splits, lists = (
                {r: v for r, v in each.items() if r != role} for each in (source.splits, source.lists)
            )
            source = replace(source, splits=splits, lists=lists)
    if "val" not in source.roles:
        source = replace(source, holdout=HELD_OUT)
        remarks.append(
            "The data has no validation split, so about a fifth of the training images is held out. Copies "
            "and near-identical images stay together."
        )
    return source
