"""Downloads ADE20K and COCO from their makers."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

from filelock import FileLock

from densevit.console import Progress
from densevit.errors import UserError
from densevit.files import writing_to
from densevit.transfer import fetched, require_space


@dataclass(frozen=True)
class Archive:
    url: str
    sha1: str
    contents: tuple[str, ...]  # the files and folders to take from it


@dataclass(frozen=True)
class Download:
    folder: str  # where the shipped configs look
    terms: str
    archives: tuple[Archive, ...]


DOWNLOADS = {
    "ade20k": Download(
        "data/ade",
        "ADE20K (MIT CSAIL) is for non-commercial research and education: ade20k.csail.mit.edu/terms",
        (
            Archive(
                "http://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip",
                "219e1696abb36c8ba3a3afe7fb2f4b4606a897c7",
                ("ADEChallengeData2016",),
            ),
        ),
    ),
    "coco": Download(
        "data/coco",
        "COCO's annotations are CC BY 4.0, and its images keep their owners' terms: cocodataset.org",
        (
            Archive(
                "http://images.cocodataset.org/annotations/annotations_trainval2017.zip",
                "8551ee4bb5860311e79dace7e79cb91e432e78b3",
                ("annotations/instances_train2017.json", "annotations/instances_val2017.json"),
            ),
            Archive(
                "http://images.cocodataset.org/zips/val2017.zip",
                "4950dc9d00dbe1c933ee0170f5797584351d2a41",
                ("val2017",),
            ),
            Archive(
                "http://images.cocodataset.org/zips/train2017.zip",
                "10ad623668ab00c62c096f0ed636d6aff41faca5",
                ("train2017",),
            ),
        ),
    ),
}


def download(archives: Sequence[Archive], folder: Path) -> None:
    """Adds what `folder` lacks. A part appears whole or not at all, and nothing there is overwritten."""
    for archive in archives:
        for part in archive.contents:
            if _is_present(folder / part):
                print(f"{folder / part} is already there.")
        if not _missing(archive, folder):
            continue
        with writing_to(folder), _claimed(folder):
            if missing := _missing(archive, folder):  # another process may have held the lock
                _add(archive, missing, folder / Path(archive.url).name)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(lock := folder / ".download.lock"):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def _missing(archive: Archive, folder: Path) -> list[str]:
    return [part for part in archive.contents if not _is_present(folder / part)]


def _is_present(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _add(archive: Archive, parts: Sequence[str], path: Path) -> None:
    if path.exists():
        _verify(archive, path, f"Delete {path} and run the command again.")
        _unpack(path, parts)
        return
    remedy = f"You can also get the file in another way, and put it in {path.parent} first."
    print(f"Downloading {archive.url}", flush=True)
    with fetched(archive.url, path, remedy) as file:
        _verify(archive, file, f"Run the command again. {remedy}")
    _unpack(path, parts)
    path.unlink()


def _verify(archive: Archive, path: Path, remedy: str) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha1").hexdigest() != archive.sha1:
            name = Path(archive.url).name
            raise UserError(f"{name} is cut off or is another file: its checksum is wrong. {remedy}")


def _unpack(path: Path, parts: Sequence[str]) -> None:
    """Puts the parts beside the archive."""
    folder, prefixes = path.parent, tuple(f"{part}/" for part in parts)
    staging = folder / f".{path.name}.unfinished"  # inside the target, so that a move is one rename
    shutil.rmtree(staging, ignore_errors=True)
    try:
        with ZipFile(path) as archive:
            wanted = [entry for entry in archive.infolist() if f"{entry.filename}/".startswith(prefixes)]
            require_space(folder, sum(entry.file_size for entry in wanted))
            for entry in Progress(wanted, f"Unpacking {path.name}"):
                archive.extract(entry, staging)
        for part in parts:
            (folder / part).parent.mkdir(exist_ok=True)
            (staging / part).rename(folder / part)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
