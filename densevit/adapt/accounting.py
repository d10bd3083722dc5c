"""Says what became of every file under the data's root."""

import os

from densevit.data.checked import Survey
from densevit.data.discovery.class_lists import class_list_rank
from densevit.data.discovery.inventory import counted
from densevit.data.sources.patterns import files_in
from densevit.tasks.base import Split


def describe_split(name: str, surveys: list[Survey]) -> str:
    images, labelled = sum(len(s.samples) for s in surveys), sum(s.amounts.total() for s in surveys)
    ignored, empty, bare = (
        sum(getattr(s, key) for s in surveys) for key in ("ignored", "empty", "unlabelled")
    )
    parts = [f"{name}: {images:,} images"]
    parts += [f"{empty:,} ({empty / images:.0%}) have no object"] if empty else []
    parts += [f"{ignored / (ignored + labelled):.1%} of the pixels are ignored"] if ignored else []
    parts += [f"{bare:,} more ({bare / (bare + images):.0%} of all) have no labels"] if bare else []
    return "; ".join(parts)


def unused_files(splits: list[Split]) -> list[str]:
    """By their paths from the root. Lists of classes and YOLO's settings were for `init` to read."""
    root = splits[0].dataset.root
    if not splits[0].dataset.data_root or any(split.dataset.root != root for split in splits):
        return []
    start = os.path.join(root, "")
    used = {p if p.startswith(start) else os.path.abspath(p) for split in splits for p in split.survey.files}
    others = (name for name in files_in(root) if start + name not in used)
    source = splits[0].dataset.source
    settings = (".yaml", ".yml") if source and source.format == "yolo" else ()
    return [name for name in others if class_list_rank(name) is None and not name.endswith(settings)]


def describe_unused(files: list[str]) -> str:
    return f"Not used ({len(files):,} files): {counted(files)}"
