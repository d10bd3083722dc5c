"""Reads weights from a path, a URL or Hugging Face, without running code from the file."""

import argparse
import hashlib
import os
import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from mmengine.logging import HistoryBuffer
from torch import Tensor

from densevit.errors import UserError

State = dict[str, Tensor]
Source = str | os.PathLike[str]

_NO_NETWORK = (
    "Download the file elsewhere and give its path (for training, --pretrained PATH), "
    "or train from scratch with --pretrained none."
)


def locate(source: Source) -> Path:
    """The local file for a path, a URL, `hf:OWNER/NAME` or `torchvision://NAME`, downloaded if need be."""
    name = os.fspath(source)
    if name.startswith("hf:"):
        return _from_hugging_face(name.removeprefix("hf:"))
    if name.startswith("torchvision://"):
        from torchvision.models import get_model_weights

        # OpenMMLab's configs mean torchvision's first recipe.
        name = get_model_weights(name.removeprefix("torchvision://"))["IMAGENET1K_V1"].url
    if name.startswith("open-mmlab://"):
        from mmengine.runner.checkpoint import get_external_models

        name = get_external_models()[name.removeprefix("open-mmlab://")]
    if name.startswith(("http://", "https://")):
        return _from_url(name)
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"There is no weights file at {path}. Give a file's path, a URL or hf:OWNER/NAME.")
    return path


def read_checkpoint(source: Source) -> dict[str, Any]:
    """Everything that a checkpoint holds, on the CPU."""
    path = locate(source)
    with path.open("rb") as file:
        start = file.read(64)
    try:
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_harmless_globals()), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file can make the readers raise nearly anything
        raise UserError(f"{path} {_fault(start, error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not weights. Save model.state_dict().")
    return content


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


def _from_url(url: str) -> Path:
    # Different models share file names such as model.pth, so the cache goes by the whole URL.
    digest = hashlib.sha256(url.encode()).hexdigest()[:12]
    path = Path(torch.hub.get_dir(), "densevit", f"{digest}-{Path(url.partition('?')[0]).name}")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(url, str(path))
        except OSError as error:
            raise UserError(f"Could not download {url} ({error}). {_NO_NETWORK}") from error
    return path


def _from_hugging_face(repository: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return Path(hf_hub_download(repository, "model.safetensors"))
        except errors.RemoteEntryNotFoundError:
            return Path(hf_hub_download(repository, "pytorch_model.bin"))
    except Exception as error:  # the hub's errors share no base class
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"Could not download hf:{repository} ({reason}). {_NO_NETWORK}") from error


def _history_statistic(owner: object, name: str) -> Any:
    """Stands in for `getattr`, through which mmengine pickles four methods of its log history."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise ValueError("Unsupported global: GLOBAL builtins.getattr")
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


def _fault(start: bytes, error: Exception) -> str:
    """Why a file with these first bytes could not be read."""
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
        return "is a web page, not weights: a download saved an error page. Delete it and download it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not weights. Run `git lfs pull`."
    if named := re.search(r"GLOBAL (\S+)", str(error)):
        return (
            f"is refused: loading it would run {named[1]}. If you trust the file, save its tensors alone "
            "with torch.save(model.state_dict(), ...) and use that."
        )
    if not start or start.startswith((b"PK", b"\x80")) or start[8:9] == b"{":
        return "is cut off or damaged. Delete it, then download or copy it again."
    return "is neither a torch checkpoint nor a safetensors file."
