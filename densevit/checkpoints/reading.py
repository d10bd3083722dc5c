"""Reads weights from a path, a URL or Hugging Face, without running code from the file."""

import argparse
import hashlib
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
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

from densevit.checkpoints.published import address_of, is_published, name_of
from densevit.checkpoints.repositories import INDEX, folder_weights, hub_file, hub_weights, shards_of
from densevit.errors import UserError, unknown_name
from densevit.transfer import Gone, explained, fetched

State = dict[str, Tensor]
Source = str | os.PathLike[str]

_ELSEWHERE = (
    "Get the file in another way and give its path (for training, --pretrained PATH), "
    "or train without it: --pretrained distil learns from a teacher, and --pretrained none from scratch."
)
_SCHEMES = ("torchvision", "modelzoo", "open-mmlab", "openmmlab", "mmcls")
_WEB = ("http://", "https://")
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<[!?a-z][ -~]", re.IGNORECASE)


class _NotWeights(UserError):
    """A file that is damaged or of another kind. A new download may mend that."""


def read_located(source: Source) -> tuple[Path, dict[str, Any]]:
    """The file and its content, for a path, a folder, a URL, `hf:`, a host's scheme or a config's name."""
    name = address_of(source)
    if name.startswith("hf:"):
        return _from_hugging_face(name)
    scheme, separator, model = name.partition("://")
    if separator and scheme in _SCHEMES:
        path, content = _from_place(mirrored(_listed_by_mmengine(scheme, model)))
        if scheme == "mmcls":  # it stands for the classifier's backbone
            state = weights_in(content)
            content = {
                k.removeprefix("backbone."): state[k] for k in state if k.startswith("backbone.")
            } or state
        return path, content
    return _from_place(mirrored(name) if is_published(name) else name)


def read_checkpoint(source: Source) -> dict[str, Any]:
    """Everything that a checkpoint holds, on the CPU."""
    return read_located(source)[1]


def mirrored(published: str) -> str:
    """Where to find published weights: DENSEVIT_MIRROR takes the place of a URL's host and folders."""
    mirror = os.environ.get("DENSEVIT_MIRROR")
    if mirror and published.startswith(_WEB):
        file = f"{name_of(published)}.pth" if "?" in published else published.rpartition("/")[2]
        return f"{mirror.rstrip('/')}/{file}"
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


def _listed_by_mmengine(scheme: str, model: str) -> str:
    from mmengine.runner import checkpoint as lists

    if scheme == "mmcls":
        urls = lists.get_mmcls_models()
    elif scheme.endswith("mmlab"):
        urls, model = lists.get_external_models(), lists.get_deprecated_model_names().get(model, model)
    else:  # a bare name means torchvision's first recipe
        urls, model = lists.get_torchvision_models(), model.lower().replace("_weights.", ".")
        model = first if (first := f"{model}.imagenet1k_v1") in urls else model
    if model not in urls:
        raise unknown_name(f"{scheme}:// model", model, urls)
    return urls[model]


def _from_place(name: str) -> tuple[Path, dict[str, Any]]:
    if name.startswith(_WEB):
        return _from_url(name)
    path = Path(name).expanduser()
    path = folder_weights(path) or path
    if path.is_file():
        return path, _load_whole(path, path.with_name)
    nor = ", and no weights are published under that name" if name.isidentifier() else ""
    raise UserError(f"There is no weights file at {path}{nor}. Give a file's path, a URL or hf:OWNER/NAME.")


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
    def fetch(**options: Any) -> tuple[Path, dict[str, Any]]:
        with explained(name, _ELSEWHERE):
            path = hub_weights(name, **options)
            return path, _load_whole(path, lambda shard: hub_file(name, shard, **options))

    try:
        return fetch()
    except _NotWeights:
        return fetch(force_download=True)


def _load_whole(path: Path, find_shard: Callable[[str], Path]) -> dict[str, Any]:
    if not path.name.endswith(INDEX):
        return _load(path)
    shards = [*map(find_shard, shards_of(path))]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise UserError(f"{path} lists the shard {missing[0]}, which is not beside it. Copy all its files.")
    return {key: value for shard in shards for key, value in _load(shard).items()}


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
