"""The contract of every task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from math import ceil, inf
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement
from PIL import Image
from torch import Tensor

from densevit.configure.overrides import datasets_in, dicts_in
from densevit.configure.parts import class_counts
from densevit.data.checked import CheckedDataset, Survey
from densevit.data.discovery.proposal import Stated
from densevit.data.findings import Findings
from densevit.data.sources.source import Source
from densevit.errors import UserError
from densevit.evaluation.review import Example
from densevit.tasks.drawing import Overlay
from densevit.tasks.results import Naming, Records, Result

Size = tuple[int, int]  # height, width
FoundData = dict[str, dict[str, Any]]  # the options of each split's data set


def datasets_of(source: Source, **options: Any) -> FoundData:
    return {role: dict(options, source=source.options(), split=role) for role in source.roles}


class Split(NamedTuple):
    name: str
    dataset: CheckedDataset
    survey: Survey


class Recipe(NamedTuple):
    """What `init` goes by."""

    enough: float  # from this many images on, the published schedule is kept
    epochs: int
    batches: tuple[int, int, int]  # under 200 images, under 2,000, and above
    adamw: tuple[float, float]  # a transformer backbone's learning rate and weight decay
    # Small things are enlarged to the first of these sizes, in pixels, and not shrunk below the second.
    detail: tuple[float, float] = (0, 0)
    balance: float = 0  # a class's weight in the loss falls with this power of its pixels
    # For a model whose features change with the input's size, and which must be tested as it was trained:
    # images are taken whole up to the area of a square of this side, and otherwise in tiles.
    whole: int | None = None
    side: int | None = None  # in place of the config's short side
    window: int | None = None  # in place of the config's crop
    pixels: int | None = None  # in a step; in place of `batches`
    head_start: int = 0
    rate_batch: float = inf  # the published rate also serves batches down to this size


class Extents(NamedTuple):
    """Of some of a split's images."""

    images: np.ndarray  # their heights and widths
    things: list[tuple[int, int, float]]  # an image's index, a label, and a size in pixels


def spread(items: list[Any], most: int) -> list[Any]:
    """Evenly spaced ones."""
    return items[:: ceil(len(items) / most)]


class Task(ABC):
    """Methods that take `changes` edit the config in place, and add to the list what to tell the user."""

    name: str
    recipe: Recipe
    metric: str  # how the name of its main score ends
    scores: ClassVar[dict[str, str]]  # its headline scores' keys and titles; the first found picks best.pth
    points = 1  # what turns a score into a percentage
    dense = True  # the model reads the backbone's maps, and its pipelines give BGR, as the hosts' do
    records = Records
    # Takes a function that predicts an image, the pixels, a window's side and the overlap.
    in_windows: Callable[[Callable[[np.ndarray], Any], np.ndarray, int, int], Result] | None = None

    def __str__(self) -> str:
        return self.name

    def headline(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Those of `scores` that have a value, by their titles and in percent. Keys may have a prefix."""
        found = {name.rpartition("/")[2]: value for name, value in metrics.items() if value is not None}
        return {title: self.points * float(found[key]) for key, title in self.scores.items() if key in found}

    @abstractmethod
    def varying_sizes(self, training: bool) -> bool:
        """Whether the model's input differs in size from batch to batch."""

    def trains_at_one_size(self, config: Config) -> bool:
        """Whether this config's training batches all have one shape, so that CUDA graphs can replay them."""
        return not self.varying_sizes(training=True)

    def predicts_classes(self, model: dict[str, Any]) -> bool:
        """False for the config of a host's model that predicts something else."""
        return True

    def whole_batch_norm(self, config: Config) -> bool:
        """Whether the recipe normalises over its whole batch, so that a pass should hold all that fits."""
        return bool(config.get("sync_bn")) or any(
            part.get("type") == "SyncBN" for part in dicts_in(config.model)
        )

    @abstractmethod
    def usual_size(self, config: Config) -> Size:
        """The training crop, or the size at which the task's papers count operations."""

    @abstractmethod
    def random_labels(self, random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
        """The data sample of one image."""

    def random_batch(self, config: Config, images: int, size: Size, labelled: bool) -> dict[str, Any]:
        """As a loader would collate it. It is seeded, so the same for any two configs of one class count."""
        random = np.random.default_rng(0)
        channels = (config.model.get("backbone") or {}).get("in_channels", 3)
        pixels = random.integers(256, size=(images, channels, *size), dtype=np.uint8)
        classes = next((count for *_, count in class_counts(config)), 1)
        samples = [self.random_labels(random, size, classes) for _ in range(images)]
        shapes = dict(ori_shape=size, img_shape=size, scale_factor=(1.0, 1.0))
        for index, sample in enumerate(samples):
            sample.set_metainfo(dict(img_id=index, img_path=f"{index}.jpg", **shapes))
            for name in [] if labelled else sample.keys():
                delattr(sample, name)
        return dict(inputs=list(torch.from_numpy(pixels)), data_samples=samples)

    @abstractmethod
    def find_data(self, config: Config, root: Path, stated: Stated, changes: list[str]) -> FoundData:
        """The options of each split's data set in a folder. There is always a train and a val."""

    def adapt_to_labels(self, config: Config, splits: list[Split], changes: list[str]) -> None:  # noqa: B027
        """Sets what depends on the labels, beyond the number of classes."""

    def extents(self, split: Split) -> Extents:
        """How large a dense task's images are, and the things in them."""
        raise NotImplementedError

    def set_tiles(self, config: Config, window: Size) -> None:
        """Makes a dense task's config test and predict in overlapping tiles."""
        raise NotImplementedError

    def check(self, config: Config, splits: list[Split], findings: Findings) -> None:  # noqa: B027
        """Adds what is wrong between the splits, or between them and the model."""

    @abstractmethod
    def draw_labels(self, overlay: Overlay, sample: Any, zoom: float, naming: Naming) -> None:
        """Paints a training sample's labels over its image, which was resized by `zoom`."""

    @abstractmethod
    def compare(self, picture: Image.Image, example: Example, naming: Naming) -> dict[str, Image.Image]:
        """The report's pictures of one image's mistakes, by their titles."""

    def mend(self, config: Config) -> None:  # noqa: B027
        """Replaces or refuses the host's parts that would give this config wrong results without a word."""

    def train_loader(self, config: Config) -> dict[str, Any]:
        """The config's `train_dataloader`, or a copy that gives the same samples with less work."""
        return config.train_dataloader

    def set_tta(self, config: Config) -> None:
        """Makes the config test with its augmentations."""
        if "tta_pipeline" not in config or "tta_model" not in config:
            raise UserError(
                "--tta needs `tta_pipeline` and `tta_model` in the config. Add them, or drop --tta."
            )
        for dataset in datasets_in(config.test_dataloader):
            dataset["pipeline"] = config.tta_pipeline
        config.model = dict(config.tta_model, module=config.model)

    @abstractmethod
    def predict(
        self, model: Any, inputs: Tensor, samples: list[Any], naming: Naming, probabilities: bool = False
    ) -> list[Any]:
        """The `Result` of each image in a batch of one size, in memory that a large photo can afford."""
