"""Finds the COCO files of an export, and the folder of each one's images."""

import os
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from densevit.data.coco_file import CocoFile, NotCocoError, read_coco
from densevit.data.discovery.splits import choose_splits, role_of, spread, words_of
from densevit.data.images import list_files
from densevit.data.pairing import endings, files_below, normal
from densevit.errors import UserError

_BACKGROUND = {"background", "bg", "ignore"}


def find_coco_splits(root: Path, remarks: list[str]) -> dict[str, dict[str, Any]]:
    """`ann_file` and `data_prefix` of each split, relative to `root`."""
    images = files_below(str(root))
    files = _coco_files(root, {os.path.splitext(name)[0] for name in images})
    by_name = defaultdict(list)
    for path in images.values():
        relative = PurePosixPath(Path(path).relative_to(root).as_posix())
        by_name[normal(relative.name).casefold()].append(relative)
    return {
        role: dict(ann_file=name, data_prefix=dict(img=_image_folder(name, files[name], by_name, root)))
        for role, name in choose_splits(files, remarks).items()
    }


def find_coco_classes(file: CocoFile, remarks: list[str]) -> list[str]:
    """The file's categories, less those without objects that only stand for a parent or the background."""
    used = {name for image in file.images for name in image.counts}
    idle = [
        name
        for name in file.categories
        if name not in used and (name in file.parents or name.strip("_").lower() in _BACKGROUND)
    ]
    if idle:
        remarks.append(f"Not classes, being parent or background categories without objects: {idle}")
    return [name for name in file.categories if name not in idle]


def _coco_files(root: Path, image_stems: set[str]) -> dict[str, CocoFile]:
    names = [path.relative_to(root).as_posix() for path in list_files(root, {".json"})]
    whole_sets = [name for name in names if normal(os.path.splitext(name)[0]) not in image_stems]
    # COCO and CVAT put captions, keypoints and panoptic files beside the instances.
    instances = [name for name in whole_sets if "instances" in words_of(os.path.basename(name))]
    others = {"captions", "keypoints", "panoptic", "stuff", "info", "labels"} if instances else set()
    files = {}
    for name in whole_sets:
        if name in instances or not others.intersection(words_of(os.path.basename(name))):
            with suppress(NotCocoError):
                files[name] = read_coco(root / name)
    # A test split may come without labels.
    files = {n: f for n, f in files.items() if role_of(n) != "test" or any(i.counts for i in f.images)}
    if not files:
        hint = (
            "It has a JSON file for each image, as labelme saves them; convert them with labelme2coco.py."
            if len(whole_sets) < len(names)
            else "Export the labels in COCO format. For a folder of masks, start from a segmentation config."
        )
        raise UserError(f"No COCO file with images, annotations and categories is in {root}. {hint}")
    return files


def _image_folder(name: str, file: CocoFile, by_name: dict[str, list[PurePosixPath]], root: Path) -> str:
    """The folder that completes the most of the file's image paths."""
    votes: Counter[str] = Counter()
    for image in spread(file.images):
        for listed in {PurePosixPath(image.file), PurePosixPath(unquote(image.file))}:
            for path in by_name.get(listed.name.casefold(), ()):
                if length := len(set(endings(path)) & set(endings(listed))):
                    votes[str(path.parents[length - 1])] += length
    if not votes:
        file.findings.raise_faults()
        example = f", such as {file.images[0].file}," if file.images else ""
        raise UserError(
            f"None of the images of {name}{example} is in {root}. Export the images with the labels."
        )

    def merit(folder: str) -> tuple:
        # Splits often number their images alike, so another split's folder is the last resort.
        role = role_of(folder)
        beside = Path(folder) == Path(name).parent
        return (
            role in ("", role_of(name)),
            votes[folder],
            role == role_of(name),
            beside,
            "images" in words_of(folder),
        )

    best, *rest = sorted(votes, key=merit, reverse=True)
    if rest and merit(rest[0]) == merit(best):
        raise UserError(
            f"The images of {name} could be those in {best} or in {rest[0]}. Move one out of {root}."
        )
    return best
