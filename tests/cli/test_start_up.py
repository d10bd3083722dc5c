"""What a command imports, and what the library leaves alone."""

import subprocess
import sys

import pytest
from tiny_runs import score, segmentation_config
from untrained import save_untrained

from densevit import Predictor
from densevit.cli import main
from densevit.configure.loading import load_config
from densevit.data.formats import SUFFIXES


def imports_of(*words):
    """The modules that a fresh process imports for this command, and all that it printed."""
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "densevit", *words], capture_output=True, text=True
    )
    return {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}, done.stdout + done.stderr


@pytest.mark.parametrize("words", [["--help"], ["train", "--help"], ["--version"]], ids=" ".join)
def test_help_imports_no_large_library(words):
    modules, printed = imports_of(*words)
    assert "densevit.errors" in modules
    assert "error:" not in printed
    assert not modules & {"torch", "mmengine", "numpy"}


def test_help_names_every_label_format(capsys):
    with pytest.raises(SystemExit):
        main(["init", "--help"])
    described = capsys.readouterr().out.rpartition("--format FORMAT")[2].partition("--splits")[0]
    assert set(SUFFIXES) <= set(described.replace(",", "").split())


def test_a_misspelt_config_does_not_wait_for_torch():
    modules, printed = imports_of("train", "mpvit_upernet_ade")
    assert "Did you mean mpvit_upernet_ade20k" in printed
    assert "torch" not in modules


def test_a_detector_does_not_wait_for_mmseg():
    code = "import densevit, sys; densevit.MaskRCNN; print('mmseg.models' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False"]


def test_only_a_command_tunes_the_allocator(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr("densevit.engine.allocator.platform.libc_ver", lambda: calls.append(1) or ("", ""))
    config = segmentation_config(tmp_path)
    weights = save_untrained(load_config(config), tmp_path / "weights.pth")
    Predictor(config, weights, device="cpu")
    assert not calls
    score(config, tmp_path / "work", weights)
    assert calls


def test_a_library_that_does_not_import_points_to_the_doctor(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    command = [sys.executable, "-m", "densevit", "demo"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    (message,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert "libGL" in message
    assert "densevit doctor" in message
