"""Pairs images with masks by their names."""

import os
from collections import defaultdict

from densevit.data.images import list_images
from densevit.data.text import composed

Files = dict[str, list[str]]


def normal(name: str) -> str:
    """One spelling of a path that went through Windows or macOS."""
    return composed(name.replace("\\", "/"))


def endings(path: str | os.PathLike[str]) -> list[str]:
    """a/b/c, b/c and c, without case: an annotation file and a user may reach an image by different paths."""
    parts = normal(os.fspath(path)).casefold().split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def files_below(folder: str) -> dict[str, str]:
    """The path of each image, by its normal name within the folder."""
    folder = os.path.abspath(folder)
    return {normal(path[len(folder) + 1 :]): path for path in map(str, list_images(folder))}


def by_stem(folder: str) -> Files:
    """The images of a folder that holds no masks."""
    images: Files = defaultdict(list)
    for name, path in files_below(folder).items():
        images[os.path.splitext(name)[0]].append(path)
    return dict(images)


def pair_files(image_folder: str, mask_folder: str, mask_suffix: str = "") -> tuple[Files, Files]:
    """Images and masks by stem, which includes subfolders and excludes the extension and `mask_suffix`."""
    # In one folder and with equal stems, only the extension tells a mask from its image.
    only_png = not mask_suffix and os.path.samefile(image_folder, mask_folder)
    images: Files = defaultdict(list)
    masks: Files = defaultdict(list)
    for name, path in files_below(mask_folder).items():
        stem, extension = os.path.splitext(name)
        if stem.endswith(mask_suffix) and (extension.lower() == ".png" or not only_png):
            masks[stem.removesuffix(mask_suffix)].append(path)
    taken = {path for paths in masks.values() for path in paths}
    for name, path in files_below(image_folder).items():
        if path not in taken:
            stem = name if name in masks else os.path.splitext(name)[0]  # a.jpg may have a.jpg.png
            images[stem].append(path)
    return dict(images), dict(masks)
