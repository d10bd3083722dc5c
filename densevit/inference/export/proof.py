"""Gives a graph smaller types, and scores it beside its checkpoint on validation data."""

import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from mmengine import Config
from torchvision.transforms.v2 import RandomCrop

from densevit.adapt.checks import check_config
from densevit.checkpoints.format import check_classes
from densevit.configure.overrides import datasets_in
from densevit.configure.parts import require_parts
from densevit.console import table
from densevit.engine.hardware.device import choose_device
from densevit.engine.runner import Runner
from densevit.errors import UserError
from densevit.inference.export import int8
from densevit.inference.export.tracing import save
from densevit.models.build import building, scope_of
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.graph import levels_of
from densevit.runtimes.narrowing import narrowed
from densevit.tasks import task_of
from densevit.trained import TrainedModel
from densevit.trained.exports import exported_model

MOST_LOSS = dict(fp32=0.1, fp16=0.5, int8=0.5)  # in points of each headline score
CALIBRATION_IMAGES, CALIBRATION_SIDE = 32, 512


@dataclass(frozen=True)
class Score:
    model: str
    runtime: str
    points: dict[str, float]  # each headline score, in per cent
    seconds: float  # the median for an image, from the normalised input to the prediction


def score_table(scores: Sequence[Score]) -> str:
    rows = [
        [each.model, each.runtime, *(f"{x:.2f}" for x in each.points.values()), f"{1000 * each.seconds:.1f}"]
        for each in scores
    ]
    return table([["model", "runtime", *scores[0].points, "ms an image"], *rows], numeric=True)


class Proof:
    """Scores the checkpoint at once, so that a fault in the data shows before any long work."""

    def __init__(self, trained: TrainedModel, source: Any, precision: str) -> None:
        require_parts(trained.config, "val_dataloader", "val_evaluator")
        check_config(trained.config, ["val"])
        self.trained, self.source, self.precision = trained, source, precision
        self.checkpoint = self._score("checkpoint", deepcopy(trained.model))

    def finish(self, draft: Path) -> list[Score]:
        """Changes the fp32 file to the first smaller form that keeps the checkpoint's scores."""
        scores, limit = [self.checkpoint], MOST_LOSS[self.precision]
        for name in self._forms(draft):
            scores.append(self._score(name, self._model(draft)))
            if all(scores[-1].points[key] >= value - limit for key, value in self.checkpoint.points.items()):
                return scores
        remedy = dict(fp32="Use the checkpoint", fp16="Export in fp32", int8="Try --precision fp16")
        raise UserError(
            f"The export loses more than {limit} points on the validation data, so nothing was written. "
            f"{remedy[self.precision]}.\n{score_table(scores)}"
        )

    def _forms(self, draft: Path) -> Iterator[str]:
        """Writes each over the draft in turn, fastest first, and gives its name."""
        if self.precision == "fp32":
            yield "fp32"
            return
        images = self._calibration_images(draft) if self.precision == "int8" else []
        with TemporaryDirectory(dir=draft.parent) as folder:
            for file in filter(Path.is_file, draft.parent.iterdir()):
                shutil.move(file, folder)
            wide = Path(folder, draft.name)
            forms = int8.forms(wide, images) if images else [("fp16", narrowed(ir.load(wide)))]
            for name, model in forms:
                model.metadata_props["precision"] = self.precision
                save(model, draft)
                yield name

    def _model(self, path: Path) -> Any:
        return exported_model(self.trained.config, ExportedFile(path))

    def _score(self, name: str, model: Any) -> Score:
        print(f"Scoring the {name if name == 'checkpoint' else f'export in {name}'}.", flush=True)
        task, device = task_of(self.trained.config), choose_device()
        with TemporaryDirectory() as folder:
            config = Config(
                dict(self.trained.config.to_dict(), work_dir=folder, custom_hooks=[], visualizer=None)
            )
            loop = Runner(config, device, model=model).build_evaluation("val", "fp32")
            check_classes(self.trained.meta, self.source, loop.evaluator.dataset_meta.get("classes"))
            with _timed(model, device) as seconds:
                points = task.headline(loop.run())
        if not points:
            raise UserError(
                f"The config's val_evaluator gives no {' or '.join(task.scores)} to hold an export to."
            )
        return Score(
            name, model.graph.runtime if hasattr(model, "graph") else "torch", points, median(seconds)
        )

    def _calibration_images(self, draft: Path) -> list[np.ndarray]:
        """Training images after the test pipeline, as bytes. Large ones are cropped, which bounds memory."""
        config, preprocessor = self.trained.config, self.trained.model.data_preprocessor
        training = datasets_in(config.get("train_dataloader"))[:1]
        validation = datasets_in(config.val_dataloader)[0]
        dataset = dict(*training or [validation], pipeline=validation["pipeline"])
        options = dict(dataset=dataset, sampler=dict(type="DefaultSampler", shuffle=True))
        size = [side or CALIBRATION_SIDE for side in ExportedFile(draft).shape[2:]]
        images = []
        with scope_of(config), building("train_dataloader"):
            loader = Runner.build_dataloader(options, seed=0)
        torch.manual_seed(0)
        for batch in islice(loader, CALIBRATION_IMAGES):
            levels = levels_of(preprocessor(batch, False)["inputs"], preprocessor).round_().clamp_(0, 255)
            images.append(RandomCrop([*map(min, size, levels.shape[2:])])(levels).byte().numpy())
        return images


@contextmanager
def _timed(model: torch.nn.Module, device: torch.device) -> Iterator[list[float]]:
    """The seconds for an image in each of the model's calls."""
    began, seconds = [], []

    def now() -> float:
        getattr(torch, device.type).synchronize()
        return time.perf_counter()

    with (
        model.register_forward_pre_hook(lambda *_: began.append(now())),
        model.register_forward_hook(lambda _, __, found: seconds.append((now() - began.pop()) / len(found))),
    ):
        yield seconds
