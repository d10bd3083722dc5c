import subprocess
import tomllib
import venv
from pathlib import Path

import pytest

from densevit.cli import main
from densevit.doctor.cures import problems
from densevit.doctor.probes import Outcome

ROOT = Path(__file__).parents[2]
REQUIREMENTS = [
    "torch>=2.11",
    "mmengine>=0.11.0rc3",
    "mmcv-lite==2.1.0",
    "mmdet==3.3.0",
    "ftfy",
    'pytest; extra == "dev"',
]
HEALTHY = {
    "torch": "2.14.1+cpu",
    "mmengine": "0.11.0rc3",
    "mmcv-lite": "2.1.0",
    "mmdet": "3.3.0",
    "ftfy": "6",
}


def diagnose(changes, outcome=None):
    versions = {name: version for name, version in (HEALTHY | changes).items() if version}
    return [f"{each.cause} {each.cure}" for each in problems(versions, REQUIREMENTS, outcome or Outcome())]


FORKS = dict.fromkeys(["mmengine", "mmcv-lite", "mmdet"]) | {
    "onedl-mmengine": "0.10.12",
    "onedl-mmcv": "2.3.6",
    "onedl-mmdetection": "3.5.1",
}


@pytest.mark.parametrize("changes", [{}, {"mmcv-lite": None, "mmcv": "2.0.1"}, {"mmdet3d": "1.4.0"}, FORKS])
def test_working_installs_have_no_problem(changes):
    assert diagnose(changes) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            {"mmcv": "2.1.0"},
            "over each other. pip uninstall -y mmcv mmcv-lite && pip install --no-deps mmcv-lite",
        ),
        ({"onedl-mmcv": "2.3.6"}, "pip uninstall -y mmcv-lite onedl-mmcv &&"),
        ({"onedl-mmdetection": "3.5.1"}, "onedl-mmdetection && pip install --no-deps mmdet==3.3.0"),
        ({"mmcv-lite": None, "mmcv": "2.2.0"}, "mmcv 2.2.0 is installed, but mmcv"),
        ({"mmcv-lite": None, "mmcv-full": "1.7.2"}, "pip uninstall -y mmcv-full &&"),
        (FORKS | {"mmcv-lite": "2.1.0"}, "mmcv-lite onedl-mmcv && pip install --no-deps 'onedl-mmcv>="),
        (FORKS | {"onedl-mmengine": "0.10.8"}, "but onedl-mmengine>=0.10.12 is needed"),
        (FORKS | {"onedl-mmdetection": None, "mmdet": "3.3.0"}, "--no-deps 'onedl-mmdetection>="),
        ({"mmengine": "0.10.7"}, "pip install --no-deps 'mmengine>=0.11.0rc3'"),
        ({"torch": "2.1.0"}, "pip install 'torch>=2.11'"),
        ({"ftfy": None}, "pip install ftfy"),
    ],
)
def test_a_wrong_install_gets_its_cure(changes, expected):
    (problem,) = diagnose(changes)
    assert expected in problem


def test_a_failing_layer_gets_its_cure():
    (problem,) = diagnose({}, Outcome({}, "torchvision", "operator torchvision::nms does not exist"))
    assert "pip install --force-reinstall torch torchvision" in problem
    (problem,) = diagnose({"mmcv-lite": None, "mmcv": "2.1.0"}, Outcome({}, "mmcv ops", "undefined symbol"))
    assert "pip uninstall -y mmcv && pip install --no-deps mmcv-lite" in problem


def test_the_cure_names_the_mmcv_that_we_require():
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (problem,) = diagnose({}, Outcome({}, "mmcv ops", "undefined symbol"))
    assert next(name for name in required if name.startswith("mmcv")) in problem


def test_this_environment_is_healthy(capsys):
    main(["doctor"])
    report = capsys.readouterr().out
    assert "No problems found" in report
    assert "mmcv ops" in report and "device" in report


@pytest.mark.parametrize(
    ("module", "source", "expected"),
    [
        ("cv2", "raise ImportError('libGL.so.1: cannot open')", "pip install opencv-python-headless"),
        ("torch", "import os; os._exit(132)", "torch does not work: Python crashed with status 132"),
    ],
)
def test_a_library_that_does_not_import_is_named(tmp_path, monkeypatch, capsys, module, source, expected):
    (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SystemExit, match="needs the cures"):
        main(["doctor"])
    assert expected in capsys.readouterr().out


def test_it_runs_with_no_library_at_all(tmp_path):
    venv.create(tmp_path)
    command = [tmp_path / "bin" / "python", "-m", "densevit", "doctor"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 1
    assert "No module named 'torch'" in result.stdout
    assert "Traceback" not in result.stderr
