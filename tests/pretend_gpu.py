"""Runs a function in a process that has the pretend GPU of the shared folder."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from real_processes import CONTEXT, economise


def run_pretending(shared, function, *arguments):
    """Returns what `function` prints. The pretence replaces parts of torch for good, hence the process.

    The hosts look for a card as they are imported, which they were before the fork.
    """
    if not torch.version.cuda or not torch.__version__.startswith("2.14") or torch.cuda.is_available():
        pytest.skip("the pretend GPU needs a CUDA build of torch 2.14, and no real card")
    with TemporaryDirectory() as folder:
        output = Path(folder, "output")
        child = CONTEXT.Process(target=_main, args=(shared, output, function, arguments))
        child.start()
        child.join()
        assert child.exitcode == 0, output.read_text()
        return output.read_text()


def _main(shared, output, function, arguments):
    economise()
    sys.path.insert(0, str(shared / "gpu"))
    with output.open("w") as file, redirect_stdout(file):
        function(*arguments)
