import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from densevit.cli import main
from densevit.configure.loading import load_config, shipped_configs
from densevit.data.scenes import CLASSES

ROOT = Path(__file__).parents[2]


def check_results(folder):
    """Returns the last score."""
    assert all((folder / name).stat().st_size for name in ("best.pth", "curves.png", "demo.png"))
    assert len(list((folder / "predictions" / "overlays").iterdir())) == 8
    return json.loads((folder / "history.json").read_bytes())["val"][-1]["mIoU"]


def test_the_config_has_the_scenes_classes():
    assert load_config("demo").metainfo.classes == CLASSES


def test_the_demo_runs_twice_in_one_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("densevit.cli.demo.TRAINING_SCENES", 16)
    monkeypatch.setattr("densevit.cli.demo.UNSEEN_SCENES", 8)
    for _ in range(2):
        main(["demo", "--work-dir", str(tmp_path), "--cfg-options", "train_cfg.max_iters=2"])
        assert f"{check_results(tmp_path):.1f} mIoU on 8 unseen scenes" in capsys.readouterr().out


@pytest.mark.slow
def test_an_installed_wheel_finds_the_configs_and_its_demo_learns(tmp_path):
    source, target, elsewhere = (tmp_path / name for name in ("source", "target", "elsewhere"))
    for name in ("densevit", "configs"):  # a copy, since building writes beside the sources
        shutil.copytree(ROOT / name, source / name)
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    elsewhere.mkdir()

    def python(*words):
        environment = os.environ | {"PYTHONPATH": str(target)}
        done = subprocess.run(
            [sys.executable, *words], cwd=elsewhere, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python("-m", "build", "--wheel", "--no-isolation", source)
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", target, *source.glob("dist/*.whl"))
    shutil.rmtree(source)

    script = (
        "from densevit.configure.loading import load_config, shipped_configs\n"
        "for name in shipped_configs(): print(load_config(name).filename)"
    )
    found = [Path(line).relative_to(target / "densevit") for line in python("-c", script).splitlines()]
    assert found == [path.relative_to(ROOT) for path in shipped_configs().values()]
    python(target / "bin" / "densevit", "demo")
    assert check_results(elsewhere / "work_dirs" / "demo") >= 60
