"""Finds the folders of images and of masks in an export."""

import os
import re
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath
from typing import Any

from densevit.data.discovery.splits import choose_splits, role_of, spread, words_of
from densevit.data.images import list_images
from densevit.data.pairing import normal
from densevit.errors import UserError

_MASK_WORDS = {
    *("mask", "masks", "label", "labels", "annotation", "annotations", "ann", "anns", "annot"),
    *("gt", "truth", "groundtruth", "seg", "segmentation", "trainannot", "valannot", "testannot"),
}
_IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "photos"}
# labelme and CVAT write previews and instance masks beside the class masks.
_OTHER_WORDS = {"visualization", "visualisation", "viz", "overlay", "overlays", "preview", "previews"}
_SUFFIX = re.compile(r"[-_. ](mask|label|labels|seg|segmentation|gt|L)$", re.IGNORECASE)
_HELP = """Each mask needs the stem of its image, in a layout such as
    images/{train,val}/a.jpg  with  masks/{train,val}/a.png
    images/a.jpg  with  masks/a.png
    train/a.jpg  with  train/a_mask.png
For a COCO file, start from a detection config."""

Pair = tuple[str, str, str]  # image folder, mask folder, mask suffix


def find_mask_splits(root: Path, remarks: list[str]) -> dict[str, dict[str, Any]]:
    """`data_prefix`, and any `mask_suffix` and `ann_file`, of each split, relative to `root`."""
    paths = [PurePosixPath(path.relative_to(root).as_posix()) for path in list_images(root)]
    kinds = {folder: _kind_of(folder) for folder in {path.parent for path in paths}}
    paths = [path for path in paths if kinds[path.parent] != "other"]
    guesses = (
        [path for path in paths if kinds[path.parent] == "masks"],
        [path for path in paths if _SUFFIX.search(path.stem)],
        [path for path in paths if path.suffix.lower() == ".png"],
    )
    for masks in guesses:
        found = _pair_splits(masks, set(paths) - set(masks), root)
        if pairs := {pair[1]: pair for pair in found.values() if pair}:
            remarks += [
                f"Not used, as no image has their stems: masks such as {m}" for m in found if not found[m]
            ]
            break
    else:
        raise UserError(f"Found no images with masks in {root}. {_HELP}")
    splits: dict[str, dict[str, Any]] = {}
    for role, folder in choose_splits(pairs, remarks).items():
        image_folder, _, suffix = pairs[folder]
        splits[role] = dict(data_prefix=dict(img_path=image_folder, seg_map_path=folder))
        splits[role].update(dict(mask_suffix=suffix) if suffix else {})
    lists = [
        path.relative_to(root).as_posix() for path in sorted(root.glob("**/ImageSets/Segmentation/*.txt"))
    ]
    if lists and len(splits) == 1:  # the layout of Pascal VOC and CVAT
        return {
            role: dict(splits["train"], ann_file=name) for role, name in choose_splits(lists, remarks).items()
        }
    return splits


def _kind_of(folder: PurePosixPath) -> str:
    """What a folder holds, by the innermost part of its path that says: masks, images or other."""
    for part in reversed(folder.parts):
        words = set(words_of(part))
        if words & _OTHER_WORDS or part.startswith("SegmentationObject"):
            return "other"
        if words & _MASK_WORDS:
            return "masks"
        if words & _IMAGE_WORDS:
            break
    return "images"


def _pair_splits(
    masks: list[PurePosixPath], others: set[PurePosixPath], root: Path
) -> dict[PurePosixPath, Pair | None]:
    """The folders of each split, under the first of its masks."""
    images, groups = defaultdict(list), defaultdict(list)
    for path in others:
        for name in (path.stem, path.name):
            images[normal(name)].append(path)
    for mask in masks:
        groups[role_of(str(mask.parent))].append(mask)
    return {group[0]: _pair_folders(group, images, root) for group in groups.values()}


def _pair_folders(
    masks: list[PurePosixPath], images: dict[str, list[PurePosixPath]], root: Path
) -> Pair | None:
    """The two folders, and the suffix, under which the most of these masks meet an image."""
    votes: Counter[Pair] = Counter()
    paired = 0
    for mask in spread(masks):
        suffix = found[0] if normal(mask.stem) not in images and (found := _SUFFIX.search(mask.stem)) else ""
        role = role_of(str(mask.parent))
        candidates = images.get(normal(mask.stem.removesuffix(suffix)), [])
        candidates = [image for image in candidates if role_of(str(image.parent)) in ("", role)]
        paired += bool(candidates)
        for image in candidates:
            one, other = image.parent, mask.parent
            while one.name and one.name == other.name and not role_of(one.name):  # subfolders that both have
                one, other = one.parent, other.parent
            votes[str(one), str(other), suffix] += 1
    if not votes:
        return None
    (best, count), *rest = votes.most_common()
    if rest and (rest[0][1] == count or count < paired):
        first, second = (f"{os.path.join(root, pair[0])} with {pair[1]}" for pair in (best, rest[0][0]))
        raise UserError(
            f"One split has several folders: {first}, and {second}. Keep one pair in {root}. {_HELP}"
        )
    return best
