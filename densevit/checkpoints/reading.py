"""Reads weights from a path, a URL or Hugging Face, without running code from the file."""

import argparse
import hashlib
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
import safetensors.torch
import torch
from filelock import FileLock
from mmengine.logging import HistoryBuffer
from torch import Tensor

from densevit.errors import UserError
from densevit.transfer import Gone, explained, fetched

State = dict[str, Tensor]
Source = str | os.PathLike[str]

REPOSITORY_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in a folder of transformers or timm
_ELSEWHERE = (
    "Get the file in another way and give its path (for training, --pretrained PATH), "
    "or train without it: --pretrained distil learns from a teacher, and --pretrained none from scratch."
)
_WEB = ("http://", "https://")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-z][ -~]", re.IGNORECASE)


class _NotWeights(UserError):
    """A file that is damaged or of another kind. A new download may mend that."""


def read_located(source: Source) -> tuple[Path, dict[str, Any]]:
    """The file for a path, a folder, a URL, `hf:OWNER/NAME` or `torchvision://NAME`, and its content."""
    name = os.fspath(source)
    if name.startswith("hf:"):
        return _from_hugging_face(name)
    if name.startswith("torchvision://"):
        from torchvision.models import get_model_weights

        # OpenMMLab's configs mean torchvision's first recipe.
        name = get_model_weights(name.removeprefix("torchvision://"))["IMAGENET1K_V1"].url
    if name.startswith("open-mmlab://"):
        from mmengine.runner.checkpoint import get_external_models

        name = get_external_models()[name.removeprefix("open-mmlab://")]
    if name.startswith(_WEB):
        return _from_url(name)
    path = Path(name).expanduser()
    path = next((path / file for file in REPOSITORY_WEIGHTS if (path / file).is_file()), path)
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}. Give a file's path, a URL or hf:OWNER/NAME.")
    return path, _load(path)


def read_checkpoint(source: Source) -> dict[str, Any]:
    """Everything that a checkpoint holds, on the CPU."""
    return read_located(source)[1]


def mirrored(published: str) -> str:
    """Where to find published weights: DENSEVIT_MIRROR takes the place of a URL's host and folders."""
    mirror = os.environ.get("DENSEVIT_MIRROR")
    if mirror and published.startswith(_WEB):
        return f"{mirror.rstrip('/')}/{published.rpartition('/')[2]}"
    return published


def weights_in(checkpoint: Mapping[str, Any]) -> State:
    """A checkpoint's tensors by name, less what DDP and torch.compile add to names."""
    for wrapper in ("state_dict", "model", "model_state_dict", "model_state", "module"):
        if isinstance(checkpoint.get(wrapper), Mapping):
            return weights_in(checkpoint[wrapper])
    return {
        str(key).replace("_orig_mod.", "").removeprefix("module."): value
        for key, value in checkpoint.items()
        if isinstance(value, Tensor)
    }


def _from_url(url: str) -> tuple[Path, dict[str, Any]]:
    # Different models share file names such as model.pth, so the cache goes by the whole URL.
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    path = Path(torch.hub.get_dir(), "densevit", f"{digest}-{Path(url.partition('?')[0]).name}")
    with suppress(FileNotFoundError, _NotWeights):  # before the lock, as a filled cache may be read-only
        return path, _load(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            with suppress(FileNotFoundError, _NotWeights):  # another process may have fetched it meanwhile
                return path, _load(path)
            with fetched(url, path, _ELSEWHERE) as file:
                if _WEB_PAGE.match(_first_bytes(file)):
                    raise Gone(url, "it sent a web page", _ELSEWHERE)
                return path, _load(file, f"The file at {url}")
    except OSError as error:
        raise UserError(f"Could not keep {url} ({error}). Set TORCH_HOME to another folder.") from error


def _from_hugging_face(name: str) -> tuple[Path, dict[str, Any]]:
    from huggingface_hub import errors, hf_hub_download

    def fetch(**options: Any) -> tuple[Path, dict[str, Any]]:
        repository = name.removeprefix("hf:")
        with explained(name, _ELSEWHERE):
            try:
                path = Path(hf_hub_download(repository, "model.safetensors", **options))
            except errors.RemoteEntryNotFoundError:
                path = Path(hf_hub_download(repository, "pytorch_model.bin", **options))
        return path, _load(path)

    try:
        return fetch()
    except _NotWeights:
        return fetch(force_download=True)


def _load(path: Path, name: str | None = None) -> dict[str, Any]:
    start, name = _first_bytes(path), name or str(path)
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can make the readers raise nearly anything
        if isinstance(error, UnpicklingError) and start.startswith((b"PK", b"\x80")):
            raise UserError(
                f"{name} is refused: loading it would run {_code_in(path)}. If you trust the file, save its "
                "tensors alone with torch.save(model.state_dict(), ...) and use that."
            ) from error
        raise _NotWeights(f"{name} {_fault(start)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{name} holds a {type(content).__name__}, not weights. Save model.state_dict().")
    return content


def _code_in(path: Path) -> str:
    """The classes and functions that a file names. torch lists them only for its present format."""
    names: list[str] = []
    with suppress(ValueError, UnpicklingError), torch.serialization.safe_globals(_harmless_globals()):
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    return ", ".join(names[:3]) or "its code"


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _history_statistic(owner: object, name: str) -> Any:
    """Stands in for `getattr`, through which mmengine pickles four methods of its log history."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise UnpicklingError(f"getattr of {name}")
    return getattr(HistoryBuffer, name)


def _harmless_globals() -> list[Any]:
    """The data types that ordinary training checkpoints hold beside their tensors."""
    rebuilders = [np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        argparse.Namespace,
        HistoryBuffer,
        (_history_statistic, "builtins.getattr"),
        (OrderedDict, "mmengine.config.config.ConfigDict"),
        (OrderedDict, "yacs.config.CfgNode"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bBhHiIlLefdU"},
        *[(f, f"numpy.{core}.multiarray.{f.__name__}") for f in rebuilders for core in ("core", "_core")],  # type: ignore[union-attr]
    ]


def _fault(start: bytes) -> str:
    """Why a file with these first bytes could not be read."""
    if _WEB_PAGE.match(start):
        return "is a web page, not weights: a download saved an error page. Delete it and download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run `git lfs pull`."
    if start[2:11] == b"\x12\x07pytorch":
        return "is an ONNX file. Only predict, test and Predictor take one, if its name ends in .onnx."
    if not start or start.startswith((b"PK", b"\x80")) or start[8:9] == b"{":
        return "is cut off or damaged. Delete it, then download or copy it again."
    return "is neither a torch checkpoint nor a safetensors file."
