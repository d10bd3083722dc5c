"""AlterNet's build-up rule: a greedy search for the blocks that are to attend."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dist import is_main_process

from densevit.configure.writing import config_text
from densevit.console import say
from densevit.engine import runs
from densevit.engine.hardware.distributed import process_group
from densevit.engine.session import session
from densevit.errors import UserError
from densevit.files import writable_folder, write_json
from densevit.models.backbones.alternet import AlterNet
from densevit.tasks import task_of

Layout = tuple[str, ...]


def build_up(depths: Sequence[int], score: Callable[[Layout], float]) -> Layout:
    """From the CNN's end backwards, every second block attends, until that stops helping in its stage."""
    best = tuple("c" * depth for depth in depths)
    record = score(best)
    for stage in reversed(range(len(depths))):
        for block in range(depths[stage] - 1, 0, -2):  # a stage's first block changes the map's shape
            word = f"{best[stage][:block]}A{best[stage][block + 1 :]}"
            candidate = (*best[:stage], word, *best[stage + 1 :])
            if not (result := score(candidate)) > record:
                break
            best, record = candidate, result
    return best


def search_layout(config: Config, *run_options: str) -> Layout:
    """Trains each candidate in a folder of its own, and goes on from where search.json and they stop.

    `run_options` are the device, precision and compilation of `runs.train`.
    """
    backbone = config.get("model", {}).get("backbone", {})
    if task_of(config).dense or backbone.get("type") != "densevit.AlterNet":
        raise UserError(
            "The search needs a classifier on densevit.AlterNet, such as alternet_resnet50_cifar100."
        )
    words = backbone.get("layout") or AlterNet.sizes(backbone.get("arch", "resnet50")).layout()
    path = Path(config.work_dir, "search.json")
    settings = Config({key: value for key, value in config.items() if key not in ("work_dir", "launcher")})
    record = _read_record(path, config_text(settings))

    def score(layout: Layout) -> float:
        name = "-".join(layout)
        if name not in record["top1"]:
            _write_record(path, record)  # first of all, so that a half-trained candidate has its config
            record["top1"][name] = _train(config, layout, path.with_name(name), run_options)
            _write_record(path, record)
        say(f"Layout {name}: top-1 {record['top1'][name]:.2f}")
        return record["top1"][name]

    with process_group(config, run_options[0]), session():
        best = build_up([len(word) for word in words], score)
        _write_record(path, dict(record, best=best))
        say(f"The best is model.backbone.layout={best}, trained in {path.with_name('-'.join(best))}")
    return best


def _train(config: Config, layout: Layout, folder: Path, run_options: Sequence[str]) -> float:
    """The last checkpoint's accuracy on the validation data. All candidates share a seed."""
    candidate = Config(config.to_dict(), filename=config.filename, cfg_text=" ")
    candidate.model.backbone.layout = layout
    candidate.update(work_dir=str(folder), resume="auto", randomness=config.get("randomness") or dict(seed=0))
    candidate.update(test_dataloader=candidate.val_dataloader, test_evaluator=candidate.val_evaluator)
    return runs.test(candidate, runs.train(candidate, *run_options), *run_options[:1])["accuracy/top1"]


def _read_record(path: Path, settings: str) -> dict[str, Any]:
    if not path.exists():
        return dict(top1={}, config=settings)
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(
            f"{path} is damaged. Delete it: the candidates' checkpoints are used again."
        ) from error
    if record["config"] != settings and (record["top1"] or any(path.parent.glob("*/*.pth"))):
        raise UserError(
            f"The search in {path.parent} began with other settings, so its scores would not compare. "
            "Repeat its config and flags, or give this search its own --work-dir."
        )
    return record if record["config"] == settings else dict(top1={}, config=settings)


def _write_record(path: Path, record: dict[str, Any]) -> None:
    if is_main_process():
        writable_folder(path.parent, "--work-dir")
        write_json(path, record)
