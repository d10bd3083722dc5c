"""Runs a function in a process that has the pretend GPU of the shared folder."""

import importlib
import os
import subprocess
import sys

import pytest
import torch


def run_pretending(shared, function, *arguments):
    """Returns what `function` prints. The pretence replaces parts of torch for good, hence the process."""
    if not torch.version.cuda or not torch.__version__.startswith("2.14"):
        pytest.skip("the pretend GPU needs a CUDA build of torch 2.14")
    path = os.pathsep.join([str(shared / "gpu"), *sys.path])
    command = [sys.executable, __file__, function.__module__, function.__name__, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr
    return child.stdout


if __name__ == "__main__":
    # These look for a card as they are imported, and must not find this one.
    for name in ("densevit", "mmdet.models", "mmseg.models", "mmengine.runner"):
        importlib.import_module(name)
    getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*sys.argv[3:])
