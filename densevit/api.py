"""The commands as functions. Each takes its command's arguments, prints what it prints, and returns a result.

A user's mistake raises `densevit.errors.UserError`. Importing this module loads no large library.
"""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from densevit.errors import UserError, unknown_name
from densevit.files import writing_to
from densevit.turns import in_turn

if TYPE_CHECKING:
    from mmengine import Config

    from densevit.adapt.data_report import DataSummary
    from densevit.data.findings import Findings
    from densevit.inference.export.writing import Exported

AnyPath = str | os.PathLike[str]
Options = Mapping[str, Any] | None

# The shipped configs that `train` fits to a folder itself, and the flags that it then shares with `init`.
FROM_A_FOLDER = ("segmentation", "detection")
FITTING = ("images", "labels", "format", "splits", "backbone", "size", "epochs", "augment")


@dataclass(frozen=True)
class Training:
    """A finished run. Wherever weights are expected, it stands for its `checkpoint`."""

    checkpoint: Path  # the best by validation, or the last if there was no validation
    scores: dict[str, float]  # that checkpoint's, on the validation data
    last_checkpoint: Path

    def __fspath__(self) -> str:
        return str(self.checkpoint)


@in_turn()
def init(
    config: AnyPath | Config,
    out: AnyPath,
    *,
    data_root: AnyPath | None = None,
    images: str | Sequence[str] = (),
    labels: str | Sequence[str] = (),
    format: str | None = None,
    splits: str | None = None,
    backbone: str | None = None,
    size: int | None = None,
    epochs: int | None = None,
    augment: str | Sequence[str] = (),
    cfg_options: Options = None,
) -> Path:
    """Writes `out`, a config that stands alone, for the data in `data_root` or for another backbone.

    Args:
        images, labels: patterns of their paths, where `init` should not find them itself.
        format: that of the labels, where their content does not tell.
        splits: the pattern of the files that list each split's images.
        size: the longer side to which images are resized, in place of one that follows their objects.
        epochs: the number of passes over the training images, in place of one that follows their number.
        augment: "none", "no-mirror", "rotate", or the last two.
    """
    flags = dict(locals())

    from densevit.configure.writing import check_new, write_config
    from densevit.data.findings import describe

    out = Path(out).expanduser()
    check_new(out)
    new, changes, findings = _fitted("init", **flags)
    origin = config if isinstance(config, str | os.PathLike) else "a Config"
    write_config(new, out, [f"Written by `densevit init` from {origin}.", *(f"- {c}" for c in changes)])
    for note in describe(findings.notes):
        print(f"note: {note}")
    name = shlex.quote(str(out))
    if faults := "\n".join(describe(findings.faults)):
        raise UserError(f"{faults}\nWrote {out}. Mend these faults, then run `densevit check {name}`.")
    print(f"Wrote {out}. Look at the data with `densevit check {name}`, or run `densevit train {name}`.")
    return out


def _fitted(command: str, config: AnyPath | Config, **flags: Any) -> tuple[Config, list[str], Findings]:
    """What `init` makes of a config, the changes, which it prints, and what is amiss with the data.

    `flags` are all of the command's, which a question about the data repeats.
    """
    from densevit.adapt.backbone_swap import swap_backbone
    from densevit.adapt.checks import survey_config
    from densevit.adapt.for_data import adapt_to_data
    from densevit.adapt.wishes import Wishes
    from densevit.console import printable
    from densevit.data.cache import reading_once
    from densevit.data.discovery.proposal import Stated
    from densevit.data.discovery.questions import Question
    from densevit.data.findings import Findings
    from densevit.engine.hardware.device import choose_device
    from densevit.engine.session import session

    images, labels, augment = (
        [flags[key]] if isinstance(flags[key], str) else flags[key] or ()
        for key in ("images", "labels", "augment")
    )
    stated = Stated(images, labels, flags["format"], flags["splits"])
    has_sizes = any("pipeline" in key or key == "crop_size" for key in flags["cfg_options"] or ())
    on_gpu = choose_device(str(flags.get("device", "auto"))).type == "cuda"
    wishes = Wishes(flags["size"], flags["epochs"], augment, on_gpu, bool(flags.get("minutes")), has_sizes)
    given = [f"--{key}" for key in FITTING if flags[key] and key != "backbone"]
    if given and not flags["data_root"]:
        raise UserError(f"{' and '.join(given)} need --data-root, the folder that the config is fitted to.")
    new = configured(config, flags["cfg_options"])
    try:
        with session(), reading_once():
            changes, findings = swap_backbone(new, flags["backbone"]) if flags["backbone"] else [], Findings()
            if flags["data_root"]:
                changes += adapt_to_data(new, flags["data_root"], stated, wishes)
                findings = survey_config(new, ("train", "val", "test"))[1]
    except Question as question:
        start = os.fspath(config) if isinstance(config, str | os.PathLike) else config.filename or "CONFIG"
        data_first = dict.fromkeys(("data_root", *FITTING)) | flags
        raise UserError(question.asked(["densevit", command, start], data_first)) from None
    for change in changes:
        print(f"- {printable(change)}")
    return new, changes, findings


@in_turn()
def check(
    config: AnyPath | Config,
    out: AnyPath | None = None,
    *,
    data_root: AnyPath | None = None,
    cfg_options: Options = None,
) -> DataSummary:
    """Checks a config's data without training, and writes summary.json, samples and any problems in `out`."""
    loaded = configured(config, cfg_options, data_root)

    from densevit.adapt.data_report import report_data
    from densevit.engine.session import session

    with session():
        return report_data(loaded, Path(out or Path("work_dirs", _name_of(loaded), "check")).expanduser())


@in_turn()
def train(
    config: AnyPath | Config,
    *,
    data_root: AnyPath | None = None,
    work_dir: AnyPath | None = None,
    minutes: float | None = None,
    images: str | Sequence[str] = (),
    labels: str | Sequence[str] = (),
    format: str | None = None,
    splits: str | None = None,
    backbone: str | None = None,
    size: int | None = None,
    epochs: int | None = None,
    augment: str | Sequence[str] = (),
    pretrained: AnyPath | None = None,
    resume: AnyPath | bool | None = None,
    auto_scale_lr: bool = False,
    tensorboard: bool = False,
    device: str = "auto",
    precision: str = "auto",
    compile: str = "auto",
    backend: str = "auto",
    eager: bool = False,
    launcher: str | None = None,
    cfg_options: Options = None,
) -> Training:
    """Trains a model, and leaves checkpoints, best.pth and curves.png in `work_dir`.

    For the configs "segmentation" and "detection" it first does `init` and `check` on `data_root`, and also
    leaves metrics.json and report.html.

    Args:
        minutes: fits the schedule into this time, from the call to its return.
        images, labels, format, splits, backbone, size, epochs, augment: as for `init`, with those configs.
        pretrained: a backbone's or a whole model's weights, "imagenet", "distil" to learn from a teacher,
            or "none" to train from scratch. "backbone:" before a model's weights takes only their backbone.
        resume: True continues from the work folder's newest checkpoint, and a path from that one.
    """
    flags, began = dict(locals()), time.monotonic()
    from densevit.configure.overrides import add_tensorboard, set_pretrained
    from densevit.engine.training.pacing import Budget

    budget, from_a_folder = Budget(minutes, began), isinstance(config, str) and config in FROM_A_FOLDER
    if minutes and epochs:
        raise UserError("--minutes and --epochs both set the run's length. Give one of them.")
    if from_a_folder:
        loaded = _for_folder(str(config), flags)
    elif given := [f"--{key}" for key in FITTING if flags[key]]:
        raise UserError(
            f"With this config, {given[0]} is for `densevit init CONFIG --data-root DIR --out FILE`. Train "
            "the file that it writes."
        )
    else:
        loaded = configured(config, cfg_options, data_root)
    for_run(loaded, work_dir, launcher)
    if pretrained:
        set_pretrained(loaded, os.fspath(pretrained))
    if resume:
        loaded.resume = "auto" if resume is True else os.fspath(resume)
    if auto_scale_lr:
        loaded.merge_from_dict({"auto_scale_lr.enable": True})
    if tensorboard:
        add_tensorboard(loaded)

    from densevit.checkpoints.reading import read_checkpoint
    from densevit.engine import runs
    from densevit.ops.backend import using

    compile, backend = switches(compile, backend, eager)
    with using(backend):
        last = runs.train(
            loaded,
            str(device),
            precision,
            compile,
            budget=budget if minutes or from_a_folder else None,
            report=from_a_folder,
        )
    best = Path(loaded.work_dir, "best.pth")
    if not best.exists():
        return Training(last, {}, last)
    result = Training(best, read_checkpoint(best)["meta"]["scores"], last)
    if from_a_folder and os.environ.get("RANK", "0") == "0":
        _conclude(loaded, result)
    return result


def _conclude(config: Config, result: Training) -> None:
    from densevit.configure.splits import tested_split
    from densevit.engine.training.history import headline

    name = shlex.quote(str(result.checkpoint))
    print(f"\nThe model is {result.checkpoint}. On the validation data: {headline(result.scores)}")
    print(f"Its mistakes are in {result.checkpoint.with_name('report.html')}")
    print(f"Run it with `densevit predict {name} IMAGES --out DIR`.")
    if tested_split(config) == "test":
        print(f"`densevit test {name}` scores it on the test split, which training has not looked at.")


def _for_folder(name: str, flags: dict[str, Any]) -> Config:
    """A config that is fitted to the data. A resumed run keeps the one that it began with."""
    from densevit.configure.writing import write_config
    from densevit.engine.work_folder import LAST_CONFIG

    folder = earlier = Path(flags["work_dir"] or Path("work_dirs", name)).expanduser()
    if isinstance(resume := flags["resume"], str | os.PathLike) and resume != "auto":
        earlier = Path(resume).expanduser().parent
    if resume and (earlier / LAST_CONFIG).is_file() and any(earlier.glob("*.pth")):
        print(f"The run keeps the config that it began with, {earlier / LAST_CONFIG}")
        config = configured(earlier / LAST_CONFIG, flags["cfg_options"], flags["data_root"])
    elif flags["data_root"]:
        with TemporaryDirectory() as scratch:  # options steer the fitting, and then have the last word
            write_config(_fitted("train", **flags)[0], file := Path(scratch, f"{name}.py"))
            config = configured(file, flags["cfg_options"])
    else:
        raise UserError(f"`densevit train {name}` needs --data-root, the folder of your labelled images.")
    config.work_dir = str(folder)
    return config


@in_turn()
def test(
    config: AnyPath | Config,
    weights: AnyPath | None = None,
    *,
    data_root: AnyPath | None = None,
    work_dir: AnyPath | None = None,
    split: str | None = None,
    tta: bool = False,
    confusion_matrix: bool = False,
    device: str = "auto",
    precision: str = "auto",
    compile: str = "auto",
    backend: str = "auto",
    eager: bool = False,
    launcher: str | None = None,
    cfg_options: Options = None,
) -> dict[str, Any]:
    """Scores a model's file or name, or a config's weights. Writes metrics.json and report.html.

    Args:
        split: "train", "val" or "test". The default is the test split, or val if there is none.

    Returns:
        What metrics.json gets.
    """
    from densevit.configure.overrides import add_confusion_matrix
    from densevit.configure.splits import choose_split
    from densevit.engine import runs
    from densevit.ops.backend import using
    from densevit.tasks import task_of
    from densevit.trained import open_model

    loaded, file = open_model(config, weights, cfg_options, data_root, with_data=True)
    name = _name_of(loaded) if loaded.filename else Path(file).resolve().parent.name
    # A training run of this config keeps its own metrics.
    for_run(loaded, work_dir, launcher, f"{name}_published" if file.published else name)
    if split:
        choose_split(loaded, split)
    if tta:
        task_of(loaded).set_tta(loaded)
    if confusion_matrix:
        add_confusion_matrix(loaded)
    compile, backend = switches(compile, backend, eager)
    with using(backend):
        metrics = runs.test(loaded, file, str(device), precision, compile)
    scores = task_of(loaded).headline(metrics)
    if file.published and file.published.scores and scores and os.environ.get("RANK", "0") == "0":
        print(f"\n{file.published.beside(scores)}")
    return metrics


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it from a module that imports it


@in_turn()
def export(
    config: AnyPath | Config,
    weights: AnyPath | None = None,
    *,
    out: AnyPath | None = None,
    size: tuple[int, int] | None = None,
    precision: str = "fp32",
    data_root: AnyPath | None = None,
    backbone_only: bool = False,
    cfg_options: Options = None,
) -> Exported:
    """Writes a model's file, or a config's or backbone's weights, as ONNX that is checked against torch.

    Args:
        out: a new file; by default the weights' name with .onnx, in the current folder.
        size: fixes the input to one image of this height and width.
        precision: "fp32", "fp16" or "int8". The last two must keep the score on the validation data.
        data_root: the data, in place of the config's. With it, an fp32 file is scored too.
    """
    if precision not in ("fp32", "fp16", "int8"):
        raise unknown_name("precision", precision, ("fp32", "fp16", "int8"))
    needed = ["onnx", "onnxruntime", "onnxscript", *["nncf"] * (precision == "int8")]
    if missing := " ".join(name for name in needed if not find_spec(name)):
        raise UserError(f"This export needs more packages. Run `pip install {missing}`.")
    if size and not all(32 <= side <= 8192 for side in size):
        raise UserError("--size takes a height and a width from 32 to 8192.")
    source = weights or (config if isinstance(config, str | os.PathLike) else "model")
    path = Path(out or f"{Path(source).stem}.onnx").expanduser()
    if os.path.lexists(path):
        raise UserError(f"{path} exists. Delete it, or give --out another file's name.")

    from densevit.engine.session import session
    from densevit.inference.export.networks import is_backbone, named_backbone, network_of
    from densevit.inference.export.proof import Proof
    from densevit.inference.export.writing import write_onnx
    from densevit.runtimes.file import is_export

    scored = bool(data_root) or precision != "fp32"
    if is_export(source):
        raise UserError(f"{source} is an export already. Give the checkpoint that it was made from.")
    if scored and (backbone_only or is_backbone(config)):
        raise UserError("A backbone has no score to keep, so it takes neither --precision nor --data-root.")
    with session():
        if is_backbone(config):
            network = named_backbone(str(config), weights, cfg_options)
        else:
            network = network_of(config, weights, cfg_options, data_root, backbone_only)
        proof = Proof(network.trained, source, precision) if scored and network.trained else None
        print("Exporting and checking.", flush=True)
        with writing_to(path):
            result = write_onnx(network, path, size, proof)
    print(result)
    return result


def switches(compile: str, backend: str, eager: bool) -> tuple[str, str]:
    """The compilation and the backend, once `eager` has had its say."""
    if eager and (compile not in ("auto", "off") or backend == "triton"):
        raise UserError("--eager runs neither compiled code nor Triton kernels. Drop it, or the other flag.")
    return ("off", "torch" if backend == "auto" else backend) if eager else (compile, backend)


def configured(name: AnyPath | Config, options: Options, data_root: AnyPath | None = None) -> Config:
    from densevit.configure.loading import load_config
    from densevit.configure.overrides import set_data_root

    config = load_config(name, options)
    if data_root:
        set_data_root(config, data_root)
    return config


def for_run(
    config: Config, work_dir: AnyPath | None, launcher: str | None, name: str | None = None
) -> Config:
    default = config.get("work_dir") or Path("work_dirs", name or _name_of(config))
    config.work_dir, config.launcher = str(Path(work_dir or default).expanduser()), launcher
    return config


def _name_of(config: Config) -> str:
    return Path(config.filename or "run").stem
