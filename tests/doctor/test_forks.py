"""densevit on the maintained forks. DENSEVIT_FORKS names a folder that `pip install --target` filled:

    pip install --no-deps --target forks onedl-mmengine==0.10.12 onedl-mmcv==2.3.6 \\
        onedl-mmdetection==3.5.1 onedl-mmsegmentation==1.4.2
    pip install --no-deps --target forks imaug imageio scikit-image lazy-loader  # for the fork of mmdet
    DENSEVIT_FORKS=forks pytest -m slow tests/doctor/test_forks.py

These versions are the oldest that `densevit doctor` accepts.
"""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs this environment's Python with the forks in the place of the four hosts."""
    if not (forks := os.environ.get("DENSEVIT_FORKS")):
        pytest.skip("DENSEVIT_FORKS is not set")
    venv.create(folder := tmp_path_factory.mktemp("forks"), symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", dict(base=folder)))
    hosts = ("mmcv", "mmengine", "mmdet", "mmseg")
    others = [
        each for each in Path(sysconfig.get_path("purelib")).iterdir() if not each.name.startswith(hosts)
    ]
    for name, path in {each.name: each for each in [*others, *Path(forks).absolute().iterdir()]}.items():
        (packages / name).symlink_to(path)

    def run(*words):
        command = [folder / "bin" / "python", *words]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_the_doctor_accepts_them(python):
    report = python("-m", "densevit", "doctor")
    assert report.count("onedl-") == 4
    assert "No problems found" in report


def test_runs_and_the_hosts_tools_work_on_them(python):
    files = [f"tests/engine/test_{name}.py" for name in ("hooks", "hosts_tools", "layer_decay")]
    assert " passed" in python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *files)
