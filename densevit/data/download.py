"""Downloads ADE20K and COCO from their makers."""

import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from zipfile import ZipFile

import torch

from densevit.console import Progress
from densevit.errors import UserError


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
        missing = [part for part in archive.contents if not _is_present(folder / part)]
        for part in archive.contents:
            if part not in missing:
                print(f"{folder / part} is already there.")
        if not missing:
            continue
        path = folder / Path(archive.url).name
        # Inside the target, so that moving a part into place is one rename.
        staging = folder / f".{path.name}.unfinished"
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True, exist_ok=True)
            was_given = path.exists()
            if was_given:
                _verify(archive, path, f"Delete {path} and run the command again.")
            else:
                _fetch(archive, staging / path.name, folder)
                (staging / path.name).rename(path)
            _unpack(path, missing, staging)
            for part in missing:
                (folder / part).parent.mkdir(exist_ok=True)
                (staging / part).rename(folder / part)
            if not was_given:
                path.unlink()
        except OSError as error:
            raise UserError(f"Could not write to {folder} ({error}). Free space, or change --out.") from error
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _is_present(path: Path) -> bool:
    return path.is_file() or (path.is_dir() and any(path.iterdir()))


def _fetch(archive: Archive, path: Path, folder: Path) -> None:
    remedy = f"Run the command again, or download the file in another way and put it in {folder} first."
    print(f"Downloading {archive.url}", flush=True)
    try:
        torch.hub.download_url_to_file(archive.url, str(path))
    except (OSError, HTTPException) as error:
        raise UserError(f"Could not download {archive.url} ({error}). {remedy}") from error
    _verify(archive, path, remedy)


def _verify(archive: Archive, path: Path, remedy: str) -> None:
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha1").hexdigest() != archive.sha1:
            raise UserError(f"{path.name} is cut off or is another file: its checksum is wrong. {remedy}")


def _unpack(path: Path, parts: Sequence[str], folder: Path) -> None:
    prefixes = tuple(f"{part}/" for part in parts)
    with ZipFile(path) as archive:
        wanted = [name for name in archive.namelist() if f"{name}/".startswith(prefixes)]
        for name in Progress(wanted, f"Unpacking {path.name}"):
            archive.extract(name, folder)
