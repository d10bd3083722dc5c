"""Holds a data set's images to the kind that its pipeline reads."""

from collections.abc import Iterable, Mapping
from typing import Any

from densevit.data.findings import Findings
from densevit.data.image_kind import Profile, flatness, mismatch

_LOADERS = ("LoadImage", "LoadImageFromFile")
_LEARN = "`densevit init CONFIG --data-root DIR --out FILE` learns the kind of the training images."


def check_images(steps: Iterable[Any], profiles: Mapping[str, Profile], findings: Findings) -> None:
    """One blank image is a dark frame or an empty tile. If most are, they are on another scale."""
    loader = next((step for step in steps if type(step).__name__ in _LOADERS), None)
    if loader is None or getattr(loader, "color_type", "color") != "color":
        return
    kind, flat, deep = getattr(loader, "kind", None), [], 0
    for path, profile in profiles.items():
        if problem := mismatch(kind, profile):
            findings.fault(f"Images are not of the kind that the config reads. {_LEARN}", f"{path} {problem}")
        elif profile.distinct:
            deep += 1
            flat += [f"{path} {problem}"] if (problem := flatness(kind, profile)) else []
    if len(flat) > deep * max(0.5, kind.blanks if kind else 0):
        findings.fault(f"The model would see these images nearly black, or all of one shade. {_LEARN}", *flat)
    elif flat:
        findings.note("The model sees these images nearly black, or all of one shade.", *flat)
