"""Finds the files that each label many images, and the folder of each one's images."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import PurePosixPath

from densevit.data.coco_file import CocoFile
from densevit.data.discovery.content import format_of_set
from densevit.data.discovery.links import Link, is_preview
from densevit.data.discovery.roles import IMAGE_WORDS, LABEL_WORDS, roles_of, shared_start, spread, words_of
from densevit.data.formats import read_set
from densevit.data.images import IMAGE_SUFFIXES
from densevit.data.pairing import endings, normal
from densevit.data.sources.patterns import suffix_of
from densevit.data.sources.samples import ImageFinder
from densevit.data.sources.source import Source
from densevit.errors import UserError

# COCO and CVAT put these beside the instances.
_OTHER_WORDS = {"captions", "keypoints", "panoptic", "stuff", "info", "labels"}
_MOST_SETS = 30  # of one folder; more are each for one image


def find_set_links(root: str, files: list[str], obstacles: list[str]) -> list[Link]:
    """`obstacles` collects why a file of such a kind could not be used."""
    pictures = [path for path in files if suffix_of(path) in IMAGE_SUFFIXES]
    finder = ImageFinder(path for path in pictures if not is_preview(path.rpartition("/")[0]))
    found = dict(_find_sets(root, files, obstacles))
    roles = roles_of([*found, *{path[: path.rfind("/") + 1] for path in pictures}])
    links = []
    for name, format in found.items():
        file = read_set(os.path.join(root, name), Source(format))
        if not any(image.counts for image in file.images):  # as a test split may be
            file.findings.raise_faults()
            obstacles.append(f"{name} has no labelled objects.")
            continue
        folders = _image_folders(name, file, finder, {path: role for path, (role, _) in roles.items()})
        if not folders:
            obstacles.append(
                f"None of the images of {name}, such as {file.images[0].file}, is there. Export the images "
                "with the labels."
            )
        for folder in folders:
            images = (finder.by_name.get(e.file.rpartition("/")[2].casefold(), ()) for e in file.images)
            pairs = {(image, name) for named in images for image in named if image.startswith(folder)}
            links.append(
                Link(format, folder, name[: name.rfind("/") + 1], None, sorted(pairs) or [(folder, name)])
            )
    return links


def _find_sets(root: str, files: list[str], obstacles: list[str]) -> Iterator[tuple[str, str]]:
    groups = defaultdict(list)
    for path in files:
        if suffix_of(path) in (".json", ".csv", ".tsv", ".xml"):
            groups[path.rpartition("/")[0]].append(path)
    stems = {os.path.splitext(path)[0] for path in files if suffix_of(path) in IMAGE_SUFFIXES}
    for paths in groups.values():
        paths = [path for path in paths if os.path.splitext(path)[0] not in stems]
        words = {path: set(words_of(os.path.basename(path))) for path in paths}
        if any("instances" in each for each in words.values()):
            paths = [path for path in paths if "instances" in words[path] or not words[path] & _OTHER_WORDS]
        if len(paths) > _MOST_SETS:
            paths = [path for path in paths if words[path] & {"instances", "coco", "via", *LABEL_WORDS}][
                :_MOST_SETS
            ]
        found = {}
        for path in paths:
            try:
                if format := format_of_set(os.path.join(root, path)):
                    read_set(os.path.join(root, path), Source(format))
                found[path] = format
            except UserError as error:
                if roles_of([path]) and words[path] <= {
                    "instances",
                    "coco",
                    "json",
                    *LABEL_WORDS,
                    "train",
                    "val",
                    "valid",
                    "test",
                }:
                    raise  # going on would lose a split
                obstacles.append(str(error))
        for path, format in found.items():
            # VIA exports the same regions in both ways.
            if format and not (suffix_of(path) == ".csv" and found.get(f"{path[:-4]}.json") == "via"):
                yield path, format


def _image_folders(name: str, file: CocoFile, finder: ImageFinder, roles: dict[str, str]) -> list[str]:
    """The folder that completes the most of the file's image paths, or those that tie."""
    own, beside = roles.get(name, ""), name[: name.rfind("/") + 1]

    def fits(image: str) -> bool:  # splits often number their images alike
        return not own or roles.get(image[: image.rfind("/") + 1], "") in ("", own)

    votes: Counter[str] = Counter()
    fitting = set()
    for entry in spread(file.images):
        nearest = finder.nearest(entry.file)
        for image in finder.by_name[normal(os.path.basename(nearest[0])).casefold()] if nearest else ():
            length = max(1, len(set(endings(image)) & set(endings(entry.file))))
            folder = "".join(f"{part}/" for part in PurePosixPath(image).parts[:-length])
            votes[folder] += length
            fitting |= {folder} if fits(image) else set()

    def merit(folder: str) -> tuple:
        words = set(words_of(folder))
        kin = len(shared_start([folder.split("/"), beside.split("/")[:-1]]))
        same_role = roles.get(folder, "") == own
        return folder in fitting, votes[folder], same_role, kin, folder == beside, bool(words & IMAGE_WORDS)

    top = max(map(merit, votes), default=None)
    folders = [folder for folder in sorted(votes) if merit(folder) == top]
    if len(folders) != 1:
        return folders
    # The rest may lie in folders beside or above that one.
    parts = [folders[0].split("/")[:-1]]
    for entry in file.images:
        named = finder.by_name.get(entry.file.rpartition("/")[2].casefold(), [])
        if len(found := [*filter(fits, named)]) == 1 and not found[0].startswith(folders[0]):
            parts.append(found[0].split("/")[:-1])
    return ["".join(f"{part}/" for part in shared_start(parts))]
