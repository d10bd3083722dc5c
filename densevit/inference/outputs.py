"""Finds the files to predict, and gives each a place in the output folder that harms no other file."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from densevit.checkpoints.repositories import folder_weights
from densevit.console import say
from densevit.data.images import IMAGE_SUFFIXES, list_files
from densevit.errors import UserError

OVERLAYS, LABELS, RESULTS, CLASSES = "overlays", "labels", "results.json", "classes.json"
PRELABELS = "prelabels"
VIDEO_SUFFIXES = frozenset(
    {
        ".3gp",
        ".avi",
        ".flv",
        ".m2ts",
        ".m4v",
        ".mkv",
        ".mov",
        ".mp4",
        ".mpeg",
        ".mpg",
        ".mts",
        ".ogv",
        ".webm",
        ".wmv",
    }
)
# Pillow reads only some of these others. The rest are reported, where leaving them out would be silent.
_SUFFIXES = IMAGE_SUFFIXES | {".avif", ".heic", ".heif", ".jp2", ".jxl", ".pgm", ".ppm"}
_OURS = (OVERLAYS, LABELS, RESULTS, CLASSES, PRELABELS)
_MARKER = ".densevit-predictions"  # says that the files above are from an earlier run, and may be replaced


class Job(NamedTuple):
    path: Path
    name: str  # of its outputs, without a suffix; it keeps the folders below the one that was given


def plan(sources: Sequence[str | os.PathLike[str]], out: Path, prelabels: bool = False) -> list[Job]:
    """One job for each file, with a name of its own even where file names ignore case."""
    found = _gather([Path(source).expanduser() for source in sources], out)
    if not (out / _MARKER).exists() and (others := [name for name in _OURS if os.path.lexists(out / name)]):
        raise UserError(
            f"{out / others[0]} is not from an earlier prediction, and could be overwritten. Change --out."
        )
    if prelabels and os.path.lexists(out / PRELABELS):
        raise UserError(f"{out / PRELABELS} exists, and may hold corrections. Move it, or change --out.")
    # A video's frames go into a folder of its name.
    folders = {parent.as_posix().casefold() for job in found for parent in Path(job.name).parents}
    wanted = folders | {job.name.casefold() for job in found}
    numbers = {
        name: count(2) for job in found if is_video(job.path) and (name := job.name.casefold()) in folders
    }
    jobs = []
    for path, name in found:
        if name.casefold() in numbers:
            numbered = (f"{name}-{number}" for number in numbers[name.casefold()])
            jobs.append(Job(path, next(other for other in numbered if other.casefold() not in wanted)))
        else:
            numbers[name.casefold()] = count(2)
            jobs.append(Job(path, name))
    return jobs


def images_in(folder: Path) -> list[Path]:
    return list_files(folder, _SUFFIXES)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_input(source: str) -> bool:
    """Whether an argument is something to predict, and not weights."""
    path = Path(source).expanduser()
    if path.is_dir():  # a work folder has pictures too, but whoever gives one means its weights
        return not (folder_weights(path) or any(path.glob("*.pth")))
    return path.suffix.lower() in _SUFFIXES | VIDEO_SUFFIXES


def refuse_empty(sources: Sequence[Path]) -> NoReturn:
    places, endings = ", ".join(map(str, sources)), ", ".join(sorted(IMAGE_SUFFIXES))
    raise UserError(f"There is no image in {places}. Images end in {endings}.")


def claim(out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    (out / _MARKER).touch()


@contextmanager
def json_list(path: Path) -> Iterator[Callable[[Any], None]]:
    """Writes a list one item a line as they come. It is valid JSON even after an interruption."""
    # The error handler spells a file name's undecodable bytes as JSON's own escapes.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        separators = iter(["\n"])
        file.write("[")
        try:
            yield lambda item: print(
                next(separators, ",\n") + json.dumps(item, ensure_ascii=False), end="", file=file
            )
        finally:
            file.write("\n]\n")


def _gather(sources: list[Path], out: Path) -> list[Job]:
    written = [(out / name).resolve() for name in _OURS]
    jobs: dict[str, Job] = {}
    for source in sources:
        if not source.exists():
            raise UserError(f"{source} does not exist. Give images, videos, or folders of them.")
        is_folder, paths = source.is_dir(), []
        for path in list_files(source, _SUFFIXES | VIDEO_SUFFIXES) if is_folder else [source]:
            if not any(map(path.resolve().is_relative_to, written)):
                paths.append(path)
            elif path.is_symlink() or any(map(source.resolve().is_relative_to, written)):
                raise UserError(f"{path} lies where the results go, and could be overwritten. Change --out.")
        images = [path for path in paths if not is_video(path)]
        if 0 < len(images) < len(paths):  # one video can take longer than all the photos
            say(f"{source} has images, so its videos are left out. Name those that should be predicted.")
        for path in images or paths:
            name = (path.relative_to(source) if is_folder else Path(path.name)).with_suffix("")
            jobs.setdefault(os.path.abspath(path), Job(path, name.as_posix()))
    return list(jobs.values()) or refuse_empty(sources)
