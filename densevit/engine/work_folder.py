"""The files of a run: finding its newest checkpoint, pruning old ones, and making way for a new run."""

import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from densevit.checkpoints.format import write_checkpoint
from densevit.checkpoints.reading import read_checkpoint
from densevit.console import say, warn
from densevit.errors import UserError
from densevit.files import replacing, writable_folder

LOCK_PATIENCE = 5  # seconds, for a run that has just been killed to be gone
LAST_CONFIG = "last_config.py"  # that of the run whose checkpoints are in the folder
_CHECKPOINT = re.compile(r"(interim_)?(iter|epoch)_(\d+)\.pth")
_RESULTS = re.compile(
    r"best(_.*)?\.pth|last_checkpoint|last_config\.py|history\.json|curves\.png|metrics\.json|report\.html"
)


class WorkFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = writable_folder(path, "--work-dir")
        self.saving = FileLock(self.path / ".saving")  # several ranks may fail, and save, at once

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps a second training run out."""
        try:
            lock = FileLock(self.path / ".lock").acquire(timeout=LOCK_PATIENCE)
        except Timeout:
            raise UserError(
                f"Another run is training in {self.path}. Give this one its own --work-dir."
            ) from None
        with lock:
            for partial in self.path.glob(".*.partial"):
                partial.unlink()
            yield

    def checkpoints(self) -> list[Path]:
        """Those that can be resumed, newest first."""
        named = [
            (match, path) for path in self.path.glob("*.pth") if (match := _CHECKPOINT.fullmatch(path.name))
        ]
        # Names order one kind. Copying a folder can scramble its times, so only the pointer compares kinds.
        pointer = self.path / "last_checkpoint"
        last = Path(pointer.read_text().strip()).name if pointer.is_file() else None
        named.sort(
            key=lambda item: (item[1].name == last, item[0][2] == "epoch", int(item[0][3])), reverse=True
        )
        return [path for _, path in named]

    def best(self) -> list[Path]:
        return sorted(path for path in self.path.glob("best*.pth") if _RESULTS.fullmatch(path.name))

    def read_newest(self) -> tuple[Path, dict[str, Any]] | None:
        """The newest checkpoint that is whole. None if there never was one."""
        paths = self.checkpoints()
        for path in paths:
            try:
                return path, read_checkpoint(path)
            except UserError as error:
                if path == paths[-1]:
                    raise
                warn(f"Trying an earlier checkpoint, because {error}")
        return None

    def save(self, checkpoint: dict[str, Any], name: str, keep: int) -> Path:
        """Older files go only once the new one is whole. `keep` counts scheduled checkpoints, if positive."""
        path = self.path / name
        write_checkpoint(checkpoint, path)
        with replacing(self.path / "last_checkpoint") as file:
            file.write(bytes(path.resolve()))
        paths = self.checkpoints()
        scheduled = [old for old in paths if not old.name.startswith("interim_")]
        for old in set(paths) - {path, *(scheduled[:keep] if keep > 0 else scheduled)}:
            old.unlink()
        return path

    def make_way(self) -> None:
        """Moves what an earlier run left into a folder of its own."""
        files = self.checkpoints() + [path for path in self.path.iterdir() if _RESULTS.fullmatch(path.name)]
        if files:
            aside = self.path / time.strftime("earlier_%Y%m%d_%H%M%S")
            if aside.exists():
                aside = Path(tempfile.mkdtemp(prefix=f"{aside.name}_", dir=self.path))
            aside.mkdir(exist_ok=True)
            for path in files:
                path.rename(aside / path.name)
            say(f"Moved an earlier run's files to {aside}")
