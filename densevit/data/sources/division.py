"""Gives each sample of a source its split, so that no score counts what was trained on."""

import os
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from densevit.data.cache import inspect_files, once
from densevit.data.findings import Findings
from densevit.data.holdout import draw_evenly
from densevit.data.images import inspect_image
from densevit.data.sources.likeness import as_thumbnails, find_copies, groupings, origin_of
from densevit.data.sources.lists import ListReader, read_rows
from densevit.data.sources.samples import UNLABELLED, Pairing, Sample
from densevit.data.sources.source import ROLES, Source
from densevit.errors import UserError

TRAINED_ON = "Validation images are also trained on, and are left out of the score."
_LARGEST_GROUP = 0.75  # of the images; beyond it, too few would be left to hold out


@dataclass
class Part:
    """One split. `missing` has what `skip_missing` may leave out, and `left_out` what a note names."""

    samples: list[Sample] = field(default_factory=list)
    missing: list[tuple[str, str]] = field(default_factory=list)
    left_out: list[Sample] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)

    def leave_out(self, problem: str, reasons: dict[str, str]) -> None:
        if reasons:
            self.findings.note(problem, *reasons.values())
            self.left_out += [sample for sample in self.samples if sample.image in reasons]
            self.samples = [sample for sample in self.samples if sample.image not in reasons]


def read_part(root: str, source: Source, pairing: Pairing, role: str) -> Part:
    compared = role != "test" and bool(source.holdout or not source.keep_copies)
    key = repr(("parts", root, source, compared))
    return once(key, lambda: _divide(root, source, pairing, compared))[role]


def _divide(root: str, source: Source, pairing: Pairing, compared: bool) -> dict[str, Part]:
    parts = _assign(root, source, pairing)
    if not compared:
        return parts
    images = [sample.image for part in parts.values() for sample in part.samples]
    start = os.path.join(root, "")
    facts = inspect_files("images", root, [os.path.join(start, image) for image in images], inspect_image)
    small = {image: fact[-1] for image, fact in zip(images, facts, strict=True) if isinstance(fact, tuple)}

    def pictures(role: str) -> tuple[list[str], np.ndarray]:
        names = list(dict.fromkeys(sample.image for sample in parts[role].samples if sample.image in small))
        return names, as_thumbnails([small[name] for name in names])

    for part in parts.values():
        _drop_links(root, part, small)
    for role, other, problem in () if source.keep_copies else _OVERLAPS:
        copies = find_copies(root, *pictures(role), *pictures(other))
        parts[role].leave_out(problem, describe_copies(copies))
    if source.holdout:
        held = _hold_out(*pictures("train"), source, parts["val"].findings)
        parts["val"].samples += [sample for sample in parts["train"].samples if sample.image in held]
        parts["train"].samples = [sample for sample in parts["train"].samples if sample.image not in held]
    return parts


_OVERLAPS = (
    ("train", "test", "Training images are also test images, and are not trained on."),
    ("val", "test", "Validation images are also test images, and are left out of the validation score."),
    ("val", "train", TRAINED_ON),
)


def _assign(root: str, source: Source, pairing: Pairing) -> dict[str, Part]:
    parts = {role: Part() for role in ROLES}
    starts = {role: tuple(source.splits[role]) for role in reversed(ROLES) if role in source.splits}

    def role_of(*paths: str) -> str:
        return next((role for role in starts for path in paths if path.startswith(starts[role])), "")

    by_folder = [sample.role or role_of(sample.image, sample.label) for sample in pairing.samples]
    listed: dict[int, list[str]] = {}
    reader = ListReader(pairing.samples if source.lists else [])
    for role, name in source.lists.items():
        if not (path := Path(root, name)).is_file():
            for each in {role, "train"}:  # or its images could be trained on
                parts[each].findings.fault(f"{path} does not exist. Give the data's folder with --data-root.")
            continue
        rows = read_rows(path)
        indices, unknown = reader.find(rows.get(role) or rows.get("", []))
        parts[role].missing += [(f"Lines of {name} that name no image", line) for line in unknown]
        for index in dict.fromkeys(indices):
            if by_folder[index] != "test" or role == "test":
                listed.setdefault(index, []).append(role)
    for index, (sample, own) in enumerate(zip(pairing.samples, by_folder, strict=True)):
        for role in listed.get(index) or ([own] if own in starts and own not in source.lists else []):
            if sample.label or source.backgrounds:
                parts[role].samples.append(sample)
            else:
                parts[role].missing.append((UNLABELLED, sample.image))
    for label, item in pairing.orphans:
        parts[role_of(label) or "train"].missing.append(("Labels without an image", item))
    return parts


def describe_copies(copies: dict[str, str]) -> dict[str, str]:
    """A note's item for each image. One that two splits list is its own original."""
    return {one: one if one == two else f"{one} is {two}" for one, two in copies.items()}


def _drop_links(root: str, part: Part, small: dict[str, bytes]) -> None:
    """A link to an image of the same split adds nothing."""
    counts = Counter(small.get(sample.image) for sample in part.samples)
    twins = {s.image: os.path.join(root, s.image) for s in part.samples if counts[small.get(s.image)] > 1}
    firsts: dict[str, str] = {}
    reasons = {}
    for image in sorted(twins, key=lambda image: os.path.islink(twins[image])):
        if (first := firsts.setdefault(os.path.realpath(twins[image]), image)) != image:
            reasons[image] = f"{image} is {first}"
    part.leave_out("Images are links to others, and count once.", reasons)


def _hold_out(images: list[str], thumbnails: np.ndarray, source: Source, findings: Findings) -> set[str]:
    """A group's side depends on the name of its first image alone, so adding images moves none."""
    if not images:
        return set()
    for strictness, groups in enumerate(groupings(images, thumbnails)):
        # Loosely seen, the scans of different patients are alike too. A video stays whole a step further.
        if (sizes := np.bincount(groups)).max() <= (_LARGEST_GROUP if strictness else 0.5) * len(images):
            break
    else:
        raise UserError(
            f"Most labelled images are {images[sizes[groups].argmax()]} or copies of it. Training and "
            "validation need different pictures, so label more."
        )
    if strictness > 1:
        findings.note(
            "Most images look alike, so similar ones train and validate, which may flatter the score. "
            "If they are frames of one video, put another scene in a folder named val."
        )
    draws = np.full(len(sizes), np.nan)
    # A copy's name is as a rule longer than its original's, and a later frame's sorts after an earlier one's.
    origins = [*map(origin_of, images)]
    for index in sorted(range(len(images)), key=lambda index: (len(origins[index]), origins[index])):
        if np.isnan(draws[groups[index]]):
            draws[groups[index]] = draw_evenly(origins[index])
    draws[sizes > len(images) / 2] = 1
    # Among a few groups, chance may hold out too few images to choose a model by, or too many to train.
    order, share = draws.argsort(), source.holdout
    fewest, most = np.searchsorted(sizes[order].cumsum(), np.array([share / 2, share * 2]) * len(images)) + 1
    held = set(order[: min(np.clip((draws < share).sum(), fewest, most), len(order) - 1)].tolist())
    needed = set(groups[np.isin(images, source.not_held_out)].tolist())
    held = held - needed or set([group for group in order.tolist() if group not in needed][:1]) or held
    return {image for image, group in zip(images, groups, strict=True) if group in held}
