"""Accounts for the files under a root that a source does not use."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice

from densevit.data.discovery.content import head_of
from densevit.data.discovery.roles import spread
from densevit.data.findings import listing
from densevit.data.sources.patterns import suffix_of

_CONVERT = "Save each as a PNG file, with Pillow's Image.fromarray(array).save(path)."
# What users bring that densevit does not read, and what to do about it.
_UNREAD = {
    (".heic", ".heif"): "are HEIC photos. Convert them to JPEG, such as with `heif-convert`.",
    (".mat",): f"are MATLAB's. Read them with scipy.io.loadmat. {_CONVERT}",
    (".npy", ".npz", ".h5", ".hdf5"): f"are arrays. {_CONVERT}",
    (
        ".dcm",
        ".nii",
        ".nrrd",
        ".mha",
        ".mhd",
    ): f"are medical scans. Read their slices with SimpleITK. {_CONVERT}",
    (".zip", ".tar", ".gz", ".tgz", ".rar", ".7z"): "are archives. Unpack them.",
    (".mp4", ".avi", ".mov", ".mkv"): "are videos. Save their frames, as with `ffmpeg -i VIDEO %06d.jpg`.",
    (".ppm", ".pgm", ".jp2", ".jxl", ".exr"): "are pictures of a kind that is not read. Convert them to PNG.",
    (".geojson", ".shp"): "are map layers. Burn them into masks, such as with `gdal_rasterize`.",
    (".csv",): "are tables. One of boxes needs the columns filename, class, xmin, ymin, xmax and ymax.",
    (".parquet", ".arrow", ".tfrecord", ".record"): "are packed tables. Export the data set as COCO or YOLO.",
}


def by_kind(files: Iterable[str]) -> dict[str, list[str]]:
    """By folder and suffix, as in images/*.png. Below the third folder, all count together."""
    groups = defaultdict(list)
    for path in files:
        folders = path.split("/")[:-1]
        groups["/".join([*folders[:3], *["**"] * (len(folders) > 3), f"*{suffix_of(path)}"])].append(path)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def counted(files: Iterable[str], limit: int | None = 8) -> str:
    """The most numerous kinds first."""
    kinds = [
        paths[0] if len(paths) == 1 else f"{len(paths):,} of {kind}" for kind, paths in by_kind(files).items()
    ]
    return listing(kinds, limit)


def lfs_pointers(root: str, files: list[str]) -> list[str]:
    """A sentence with the remedy, if some of these files are pointers."""
    pointers = (
        name for name in files if head_of(os.path.join(root, name)).startswith(b"version https://git-lfs")
    )
    return [
        f"Files such as {name} are Git LFS pointers, not the data. Run `git lfs pull`."
        for name in islice(pointers, 1)
    ]


def unreadable_kinds(root: str, files: list[str]) -> list[str]:
    """A sentence with a remedy for each kind of file that may be the data, and cannot be used as it is."""
    found = lfs_pointers(
        root, [path for paths in [*by_kind(files).values()][:100] for path in spread(paths, 3)]
    )
    by_suffix = defaultdict(list)
    for path in files:
        by_suffix[suffix_of(path)].append(path)
    for suffixes, remedy in _UNREAD.items():
        if paths := [path for suffix in suffixes for path in by_suffix[suffix]]:
            found.append(f"Files such as {paths[0]} ({len(paths):,}) {remedy}")
    return found
