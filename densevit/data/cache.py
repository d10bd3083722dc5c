"""Remembers what reading a user's files found, in the user's cache folder and never beside the data."""

import gc
import hashlib
import marshal
import os
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from densevit.cache import cache_folder
from densevit.console import Progress
from densevit.errors import UserError

Stamp = tuple[int, int, int]
Found = TypeVar("Found")
_found: ContextVar[dict[Hashable, Any] | None] = ContextVar("found", default=None)

_THREADS = 8  # decoding releases the interpreter lock; more would multiply the memory of large images
_CHUNK = 32


@contextmanager
def reading_once() -> Iterator[None]:
    """In the block files are taken not to change, so all splits and checks share one reading of them."""
    token = _found.set({} if _found.get() is None else _found.get())
    try:
        yield
    finally:
        _found.reset(token)


def once(key: Hashable, find: Callable[[], Found]) -> Found:
    found = _found.get()
    if found is None:
        return find()
    if key not in found:
        found[key] = find()
    return found[key]


def stamp(path: str | Path) -> Stamp:
    """Changes whenever the file does, even if a copy restores its modification time."""
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@cache
def _readers() -> bytes:
    """Identifies the code that reads the files, so that nothing found by another version is trusted."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return hashlib.sha256(sys.version.encode() + sources).digest()


def remembered(kind: str, source: str | Path, refresh: Callable[[Any], Any]) -> Any:
    """`refresh(stored or None)`, stored again unless it is the same object. It must be plain data.

    Processes take turns, so one rank of a run does the work. Without a writable cache, each does it.
    """
    key = hashlib.sha256(os.fsencode(os.path.realpath(source))).hexdigest()[:32]
    folder = cache_folder()
    entry = folder / "data" / f"{kind}-{key}"
    with ExitStack() as held:
        if gc.isenabled():  # it would search millions of new lists and dicts for cycles, again and again
            gc.disable()
            held.callback(gc.enable)
        stored = None
        with suppress(OSError, EOFError, ValueError, TypeError):
            entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(FileLock(entry.with_suffix(".lock")))
            with entry.open("rb") as file:
                if file.read(len(_readers())) == _readers():
                    stored = marshal.loads(file.read())
        current = refresh(stored)
        if current is not stored:
            with suppress(OSError):
                with entry.with_suffix(".part").open("wb") as file:
                    file.write(_readers())
                    marshal.dump(current, file)
                entry.with_suffix(".part").replace(entry)
        return current


def inspect_files(kind: str, folder: str, paths: Sequence[str], inspect: Callable[[str], tuple]) -> list[Any]:
    """`inspect(path)` for each path, or the `UserError` it raised. Only new and changed files are read."""
    seen = once(("inspected", kind, folder), dict[str, Any])
    if new := [path for path in paths if path not in seen]:
        seen.update(zip(new, _inspect_files(kind, folder, new, inspect), strict=True))
    return [seen[path] for path in paths]


def _inspect_files(
    kind: str, folder: str, paths: Sequence[str], inspect: Callable[[str], tuple]
) -> list[Any]:
    failures: dict[str, UserError] = {}

    def attempt(chunk: list[str]) -> dict[str, tuple]:
        found = {}
        for path in chunk:
            try:
                found[path] = (stamp(path), inspect(path))
            except UserError as error:
                failures[path] = UserError(str(error))  # without the traceback, which holds the pixels
            except OSError as error:
                failures[path] = UserError(f"{path} cannot be read: {error.strerror}.")
        return found

    def is_current(path: str, known: dict) -> bool:
        with suppress(OSError):
            return path in known and known[path][0] == stamp(path)
        return False

    def refresh(stored: dict | None) -> dict:
        known = stored or {}
        stale = [path for path in dict.fromkeys(paths) if not is_current(path, known)]
        if not stale:
            return known
        chunks = [stale[start : start + _CHUNK] for start in range(0, len(stale), _CHUNK)]
        known = dict(known)
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
            progress = Progress(None, f"Reading {kind}", total=len(stale))
            for chunk, found in zip(chunks, pool.map(attempt, chunks), strict=True):
                known.update(found)
                progress.update(len(chunk))
        return known

    known = remembered(kind, folder, refresh)
    return [failures.get(path) or known[path][1] for path in paths]
