"""Finds the files of a Hugging Face repository, `hf:OWNER/NAME[@REVISION]`, or of a folder like one."""

import json
from pathlib import Path
from typing import Any

from densevit.errors import UserError

INDEX = ".index.json"  # ends the name of a file that lists shards
WEIGHTS_FILES = tuple(
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", INDEX)
)


def hub_file(source: str, name: str, **options: Any) -> Path:
    from huggingface_hub import hf_hub_download

    repository, revision = _parts(source)
    return Path(hf_hub_download(repository, name, revision=revision, **options))


def hub_weights(source: str, **options: Any) -> Path:
    """The file of the weights, or their index. What is cached is tried first, since that needs no host."""
    from huggingface_hub import errors, try_to_load_from_cache

    repository, revision = _parts(source)
    cached = {name: try_to_load_from_cache(repository, name, revision=revision) for name in WEIGHTS_FILES}
    *others, last = sorted(WEIGHTS_FILES, key=lambda name: not isinstance(cached[name], str))
    for name in others:
        try:
            return hub_file(source, name, **options)
        except errors.RemoteEntryNotFoundError:
            continue
    return hub_file(source, last, **options)


def folder_weights(folder: Path) -> Path | None:
    return next((folder / name for name in WEIGHTS_FILES if (folder / name).is_file()), None)


def shards_of(index: Path) -> list[str]:
    """Their names. They lie beside the index."""
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        if names and all(Path(name).name == name for name in names):
            return names
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise UserError(f"{index} does not list shards beside it in a weight_map. Save the model again.")


def _parts(source: str) -> tuple[str, str | None]:
    repository, _, revision = source.removeprefix("hf:").partition("@")
    return repository, revision or None
