"""A model with its data, and its task's own loss and metric."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.dataset import pseudo_collate
from mmengine.evaluator import Evaluator
from mmengine.registry import DATASETS
from torch import Tensor
from torch.nn import functional as F

from densevit.adapt.checks import check_config
from densevit.analysis.cka import SMALLEST_BATCH
from densevit.analysis.common import NotApplicable
from densevit.configure.overrides import datasets_in, dicts_in
from densevit.console import Progress
from densevit.engine.batches.order import PASS, SAMPLE, reseed, seed_for
from densevit.engine.logs import muted
from densevit.errors import UserError, first_line
from densevit.models.build import building, scope_of
from densevit.tasks import task_of


@dataclass
class Batch:
    samples: list[Any]
    seed: int  # for mixing, and for the boxes that a detector samples

    def __len__(self) -> int:
        return len(self.samples)


@dataclass
class Subject:
    """Every draw follows from `seed`, so that all calls, and all models on one data set, see the same images.

    Args:
        test_set: The config's, or any sequence of its pipeline's samples.
        unscored: Why the model's outputs cannot be compared with labels, if they cannot.
    """

    name: str
    config: Config
    weights: str
    model: Any
    test_set: Any
    unscored: str | None = None
    images: int | None = None
    batch_size: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        self.task = task_of(self.config)
        self.step = self.batch_size or (2 if self.task.dense else 16)
        self.chosen = self._choose(self.test_set)

    @property
    def weight_decay(self) -> float:
        return self.config.get("optim_wrapper", {}).get("optimizer", {}).get("weight_decay", 0.0)

    def feature_groups(self) -> list[list[int]]:
        """The chosen images in batches that are large enough for CKA."""
        count = max(len(self.chosen) // max(self.step, SMALLEST_BATCH), 1)
        return [group.tolist() for group in np.array_split(self.chosen, count)]

    def squares(self, indices: Sequence[int]) -> Tensor:
        """Normalised test images, as a batch of their central squares at one size."""
        squares = []
        for index in indices:
            image = self._normalised(index)
            side = min(image.shape[2:])
            top, left = ((extent - side) // 2 for extent in image.shape[2:])
            image = image[:, :, top : top + side, left : left + side]
            squares.append(F.interpolate(image, self._side, mode="bilinear") if side != self._side else image)
        return torch.cat(squares)

    def training_batches(self, count: int) -> list[Batch]:
        """Augmented. A small data set is gone through more than once."""
        dataset, _ = self.training_set
        order = np.resize(np.random.default_rng(self.seed).permutation(len(dataset)), count * self.step)
        return list(self._batches(dataset, order.tolist()))

    def fitted_batches(self) -> Iterator[Batch]:
        """Training images for `fitted_loss`. A classifier's come without augmentation."""
        if problem := self.training_set[1]:
            raise NotApplicable(f"It needs the training images. {problem}")
        dataset = self.training_set[0]
        if not self.task.dense:
            dataset = self._with_pipeline("train", "test")
        return self._batches(dataset, self._choose(dataset))

    def loss(self, model: Any, batch: Batch) -> Tensor:
        """The loss that training minimises, with the model in its present mode."""
        reseed(batch.seed)
        torch.cuda.manual_seed(batch.seed)
        data = model.data_preprocessor(pseudo_collate(deepcopy(batch.samples)), True)
        # Some detectors, such as DINO, make their loss's inputs only in training. Layers are not told.
        training, model.training = model.training, True
        try:
            return model.parse_losses(model(**data, mode="loss"))[0]
        finally:
            model.training = training

    def fitted_loss(self, model: Any, batch: Batch) -> Tensor:
        """For a classifier the NLL, which compares across recipes as their smoothed, mixed losses do not."""
        if self.task.dense:
            return self.loss(model, batch)
        data = model.data_preprocessor(pseudo_collate(batch.samples), False)
        return F.cross_entropy(model(data["inputs"]), model.data_preprocessor.targets(data["data_samples"]))

    @torch.no_grad()
    def score(self, model: Any, dataset: Any = None) -> float:
        """Top-1, mIoU or AP, in percent, on the chosen test images or on as many of `dataset`."""
        self._require_labels()
        indices = self.chosen if dataset is None else self._choose(dataset)
        dataset, ids = self.test_set if dataset is None else dataset, []
        step = 1 if self.task.varying_sizes(training=False) else self.step  # padding would change the score
        for start in Progress(range(0, len(indices), step), "scored batch"):
            data = pseudo_collate([dataset[index] for index in indices[start : start + step]])
            outputs = model.test_step(data)
            self._evaluator.process(outputs, data)
            ids += [output.get("img_id") for output in outputs]
        for metric in self._evaluator.metrics:
            if hasattr(metric, "img_ids"):  # mmdet's CocoMetric would count all other images as missed
                metric.img_ids = ids
        with muted():
            scores = self._evaluator.evaluate(len(indices))
        found = [value for name, value in scores.items() if name.endswith(self.task.metric)]
        if scores and not found:
            raise NotApplicable(f"The config's test_evaluator gives no {self.task.metric}.")
        return max(float(found[0]), 0) * self.task.points if found else 0.0  # nothing was detected

    def _require_labels(self) -> None:
        if self.unscored:
            raise NotApplicable(self.unscored)

    @cached_property
    def training_set(self) -> tuple[Any, str | None]:
        """Or else the test images under the training augmentation, and why."""
        self._require_labels()
        if not self.config.get("train_dataloader"):
            raise NotApplicable("The config has no train_dataloader.")
        try:
            check_config(self.config, ["train"])
            return build_dataset(self.config, self.config.train_dataloader.dataset), None
        except UserError as error:
            cause = first_line(error).partition(". ")[0]
            return self._with_pipeline("test", "train"), f"The training split cannot be read: {cause}."

    def _with_pipeline(self, split: str, other: str) -> Any:
        options, donor = (datasets_in(self.config[f"{name}_dataloader"])[0] for name in (split, other))
        return build_dataset(
            self.config, dict(options, pipeline=donor["pipeline"], test_mode=other == "test")
        )

    @cached_property
    def _evaluator(self) -> Evaluator:
        metrics = deepcopy(self.config.get("test_evaluator"))
        if not metrics or any(part.get("format_only") for part in dicts_in(metrics)):
            raise NotApplicable("The config has no test_evaluator that gives scores.")
        with scope_of(self.config), building("test_evaluator"), muted():
            evaluator = Evaluator(metrics)
        evaluator.dataset_meta = self.test_set.metainfo
        return evaluator

    @cached_property
    def _side(self) -> int:
        """The window of a model that slides one, which may take no other size; else the first image's."""
        test = self.config.model.get("test_cfg") or {}
        slides = test.get("mode") == "slide"
        return min(test["crop_size"] if slides else self._normalised(self.chosen[0]).shape[2:])

    def _normalised(self, index: int) -> Tensor:
        sample = self.test_set[index]
        height, width = sample["inputs"].shape[1:]
        return self.model.data_preprocessor(pseudo_collate([sample]), False)["inputs"][:, :, :height, :width]

    def _choose(self, dataset: Any) -> list[int]:
        """In random order: files sorted by class would give CKA batches of a single one."""
        order = np.random.default_rng(self.seed).permutation(len(dataset))
        return order[: self.images or (32 if self.task.dense else 256)].tolist()

    def _batches(self, dataset: Any, indices: Sequence[int]) -> Iterator[Batch]:
        for start in range(0, len(indices), self.step):
            reseed(seed_for(self.seed, SAMPLE, start))
            samples = [dataset[index] for index in indices[start : start + self.step]]
            yield Batch(samples, seed_for(self.seed, PASS, start))


def build_dataset(config: Config, options: Any) -> Any:
    with scope_of(config), building("data set"), muted():
        dataset = DATASETS.build(deepcopy(options))
    if not len(dataset):
        raise UserError(f"The data set {options.get('type')} is empty. Give its folder with --data-root.")
    return dataset
