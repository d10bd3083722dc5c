import json

import pytest
from tiny_backbones import TINY
from tiny_classifiers import classifier_config, write_patterns
from tiny_runs import arguments

from densevit import cli
from densevit.engine.layout_search import build_up
from densevit.engine.training.saving import Saver


def test_build_up_finds_the_papers_layout_from_its_findings():
    tried, helpful = [], (0, 1, 1, 2)

    def score(layout):
        tried.append(tuple(word.count("A") for word in layout))
        return -sum(abs(count - best) for count, best in zip(tried[-1], helpful, strict=True))

    assert build_up((3, 4, 6, 4), score) == ("ccc", "cccA", "cccccA", "cAcA")
    assert ["".join(map(str, counts)) for counts in tried] == [
        "0000",
        "0001",
        "0002",
        "0012",
        "0022",
        "0112",
        "0212",
        "1112",
    ]


def test_a_tie_keeps_the_convolution():
    assert build_up((2, 2), lambda layout: 50.0) == ("cc", "cc")


def test_a_stopped_search_goes_on_inside_its_candidate(tmp_path, monkeypatch):
    backbone = dict(type="densevit.AlterNet", arch=TINY["alternet"], layout=("c", "c", "c", "cA"))
    data = write_patterns(tmp_path / "data", train=2, val=1)
    config = classifier_config(tmp_path / "c.py", data, backbone, batch=6, augment=False)
    command, steps, save = (
        arguments("search", config, tmp_path, default_hooks__checkpoint__interval=1),
        [],
        Saver.save,
    )

    def save_then_stop(saver, name):
        save(saver, name)
        steps.append((saver.folder.path.name, saver.state.iter))
        if steps[-1] == ("c-c-c-cA", 1):
            raise KeyboardInterrupt

    monkeypatch.setattr(Saver, "save", save_then_stop)
    with pytest.raises(SystemExit):
        cli.main(command)
    with pytest.raises(SystemExit, match="other settings"):
        cli.main([*command, "model.label_smoothing=0"])
    cli.main(command)
    assert steps == [(name, step) for name in ("c-c-c-cc", "c-c-c-cA") for step in (1, 2)]
    record = json.loads((tmp_path / "search.json").read_text())
    assert record["top1"]["-".join(record["best"])] == max(record["top1"].values())


def test_search_needs_an_alternet(tmp_path):
    with pytest.raises(SystemExit, match="AlterNet"):
        cli.main(arguments("search", "deit_small_imagenet", tmp_path))
