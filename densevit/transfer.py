"""Fetches a file from the web, and tells a file that is gone from one that cannot be reached just now."""

import glob
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from densevit.errors import UserError, first_line

GONE_STATUSES = (403, 404, 410)


class DownloadError(UserError):
    """`cause` is the message without the remedy, for a caller that knows a better one."""

    def __init__(self, source: str, reason: str, remedy: str) -> None:
        self.cause = f"Could not download {source} ({reason})."
        super().__init__(f"{self.cause} {remedy}")


class Gone(DownloadError):
    """The host answered that it has no such file, so another try would not help."""

    def __init__(self, source: str, answer: str, remedy: str) -> None:
        super().__init__(source, f"the host says that the file is gone: {answer}", remedy)


@contextmanager
def fetched(url: str, path: Path, remedy: str) -> Iterator[Path]:
    """Gives the whole file to be checked. It becomes `path` if the block succeeds, and is deleted if not.

    An interrupted transfer stays beside `path`, and the next call continues it. Callers take turns.
    """
    from huggingface_hub import constants
    from huggingface_hub.file_download import http_get
    from huggingface_hub.utils import hf_raise_for_status, http_stream_backoff

    plain = {"Accept-Encoding": "identity"}  # sizes and ranges count the file's own bytes
    with explained(url, remedy):
        # Not HEAD, which signed addresses refuse. The body is left unread.
        with http_stream_backoff(
            "GET", url, headers=plain, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT, max_retries=2
        ) as response:
            hf_raise_for_status(response)
        size = int(response.headers.get("Content-Length", 0))
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        partial = _partial_file(path, f"{version} {size}" if version and size else None)
        have = partial.stat().st_size
        require_space(path.parent, size - have)
        with partial.open("ab") as file:
            http_get(url, file, resume_size=have, expected_size=size or None, headers=plain)
    try:
        yield partial
    except UserError:
        partial.unlink()
        raise
    partial.replace(path)


def require_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise UserError(
            f"{size / 1e6:,.0f} MB are needed in {folder}, which has {free / 1e6:,.0f}. Make room there."
        )


def _partial_file(path: Path, version: str | None) -> Path:
    """Bytes of another version of the file, or of an unknown one, are dropped: they must not be joined."""
    digest = hashlib.sha256(str(version).encode()).hexdigest()[:8]
    partial = path.with_name(f".{path.name}.{digest}.partial")
    for earlier in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        if earlier != partial or version is None:
            earlier.unlink()
    partial.touch()
    return partial


@contextmanager
def explained(source: str, remedy: str) -> Iterator[None]:
    """Turns what huggingface_hub raises into `Gone`, or else into a plain `DownloadError`."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's errors share no base class
        response = getattr(error, "response", getattr(error.__cause__, "response", None))
        status = getattr(response, "status_code", None)
        # The hub answers 401 for a repository that does not exist. A gated one is there, behind a log-in.
        missing = status in GONE_STATUSES or isinstance(error, RepositoryNotFoundError)
        if missing and not isinstance(error, GatedRepoError):
            raise Gone(source, f"HTTP {status}", remedy) from error
        raise DownloadError(source, first_line(error), remedy) from error
