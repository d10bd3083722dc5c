"""Turns what is installed, and what failed, into problems with their cures."""

import re
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata

from densevit.doctor.probes import Outcome

# Distributions that write into one folder, by the start of their names.
RIVALS = {
    "mmcv": ("mmcv", "onedl-mmcv"),
    "mmengine": ("mmengine", "onedl-mmengine"),
    "mmdet": ("mmdet$", "onedl-mmdetection$"),
    "mmsegmentation": ("mmsegmentation", "onedl-mmsegmentation"),
}
HOSTS_MMCV = ">=2.0.0rc4,<2.2.0"  # mmdet and mmseg assert this on import
# The maintained forks have version numbers of their own. These are the oldest that densevit is tested with.
FORKS = {
    "mmcv": "onedl-mmcv>=2.3.6",
    "mmengine": "onedl-mmengine>=0.10.12",
    "mmdet": "onedl-mmdetection>=3.5.1",
    "mmsegmentation": "onedl-mmsegmentation>=1.4.2",
}


@dataclass(frozen=True)
class Problem:
    cause: str
    cure: str


def installed_versions() -> dict[str, str]:
    """Each distribution's version. Of two with one name, the first on the path is the one in use."""
    found = [(each.metadata["Name"], each.version) for each in metadata.distributions()]
    return {re.sub(r"[-_.]+", "-", name).lower(): version for name, version in reversed(found) if name}


def providers(package: str, versions: Mapping[str, str]) -> list[str]:
    """The installed distributions that provide `package`, under any of its names."""
    patterns = ("opencv(-contrib)?-python",) if package == "opencv" else RIVALS.get(package, (f"{package}$",))
    return sorted(name for name in versions if re.match("|".join(patterns), name))


def problems(versions: Mapping[str, str], requirements: Iterable[str], outcome: Outcome) -> list[Problem]:
    """All that is wrong. `requirements` are densevit's own, as its metadata lists them."""
    found = list(_requirement_problems(versions, requirements))
    if outcome.failed:
        found.append(
            Problem(f"{outcome.failed} does not work: {outcome.error}", _cure(outcome, versions, found))
        )
    return found


def _requirement_problems(versions: Mapping[str, str], requirements: Iterable[str]) -> Iterator[Problem]:
    try:
        from packaging.requirements import Requirement
        from packaging.specifiers import SpecifierSet
    except ImportError:
        yield Problem("Versions cannot be checked without packaging.", "pip install packaging")
        return
    missing = []
    has_forks = {"onedl-mmcv", "onedl-mmengine"} <= versions.keys()
    for requirement in map(Requirement, requirements):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        package = requirement.name.removesuffix("-lite")
        allowed = SpecifierSet(HOSTS_MMCV) if package == "mmcv" else requirement.specifier
        names = providers(package, versions)
        is_forked = len(names) == 1 and names[0].startswith("onedl-") and package != "mmcv"
        if package in FORKS and (has_forks or is_forked):
            requirement = Requirement(FORKS[package])
            allowed = requirement.specifier
        wanted = shlex.quote(f"{requirement.name}{requirement.specifier}")
        replace = f"pip uninstall -y {' '.join(names)} && pip install --no-deps {wanted}"
        if not names:
            missing.append(wanted)
        elif len(names) > 1:
            yield Problem(f"{' and '.join(names)} are installed over each other.", replace)
        elif not allowed.contains(versions[names[0]], prereleases=True):
            needed = requirement.name.removesuffix("-lite")
            cause = f"{names[0]} {versions[names[0]]} is installed, but {needed}{allowed} is needed."
            yield Problem(cause, replace if package in RIVALS else f"pip install {wanted}")
    if missing:
        yield Problem("Some required packages are not installed.", f"pip install {' '.join(missing)}")


def _cure(outcome: Outcome, versions: Mapping[str, str], earlier: list[Problem]) -> str:
    if outcome.failed == "opencv":  # most often for want of libGL; the headless build needs no such library
        builds = providers("opencv", versions)
        removal = f"pip uninstall -y {' '.join(builds)} && " if builds else ""
        return f"{removal}pip install opencv-python-headless"
    if outcome.failed == "device":
        return "install the torch build for this GPU and driver (pytorch.org), or set CUDA_VISIBLE_DEVICES="
    if earlier:
        return "mend what is listed above, then run `densevit doctor` again"
    if outcome.failed in ("torch", "torchvision"):
        return "pip install --force-reinstall torch torchvision  # a pair, from one index, in one command"
    if outcome.failed == "mmcv ops":
        builds = providers("mmcv", versions)
        return (
            f"pip uninstall -y {' '.join(builds)} && pip install --no-deps mmcv-lite==2.1.0"
            "  # a compiled mmcv works only with the torch that it was built for"
        )
    return "reinstall the package that the error names, or install densevit in a new virtual environment"
