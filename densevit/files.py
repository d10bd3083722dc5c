"""Writes results so that a failure names its cause and leaves earlier files whole."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from densevit.errors import UserError


@contextmanager
def writing_to(place: Path, flag: str = "--out") -> Iterator[None]:
    """For a block that writes the file or folder which `flag` names."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot write to {place} ({error}). Free space, or give another {flag}.") from error


def writable_folder(name: str | Path, flag: str = "--out") -> Path:
    """Makes the folder and tries it, before any long work."""
    with writing_to(folder := Path(name).expanduser(), flag):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch.save hides a failed write behind a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        raise UserError(
            f"Could not write {path}: {cause}. Earlier files are intact: make room there, and continue "
            "a training run with --resume."
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: Any, indent: int | None = 2) -> None:
    """JSON has no NaN or infinity, so they become null."""
    content = json.loads(json.dumps(content), parse_constant=lambda name: None)
    with replacing(path) as file:
        file.write(json.dumps(content, indent=indent).encode() + b"\n")
