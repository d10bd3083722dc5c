"""Report versions, device and mmcv operations, and name the cure for a broken environment."""

import platform
import sys
from argparse import ArgumentParser, Namespace

from densevit import __version__
from densevit.errors import UserError

SHOWN = ("torch", "torchvision", "triton", "numpy", "opencv", "mmengine", "mmcv", "mmdet", "mmsegmentation")


def add_arguments(parser: ArgumentParser) -> None:
    """There are none."""


def run(args: Namespace) -> None:
    from importlib import metadata

    from densevit.doctor.cures import installed_versions, problems, providers
    from densevit.doctor.probes import probe

    def show(name: str, text: str) -> None:
        print(f"{name:<23} {text}", flush=True)

    versions = installed_versions()
    show("densevit", __version__)
    show("python", f"{platform.python_version()} ({sys.executable})")
    for package in SHOWN:
        for name in providers(package, versions) or [package]:
            show(name, versions.get(name, "not installed"))
    outcome = probe()
    for name, fact in outcome.facts.items():
        show(name, fact)

    requirements = metadata.requires("densevit") if "densevit" in versions else None
    found = problems(versions, requirements or [], outcome)
    for problem in found:
        print(f"\nProblem: {problem.cause}\nCure:    {problem.cure}", flush=True)
    if found:
        raise UserError("The environment needs the cures above.")
    print("\nNo problems found.")
