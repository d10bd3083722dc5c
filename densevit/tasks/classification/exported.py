"""An exported classifier."""

from mmengine import Config
from torch import Tensor

from densevit.configure.parts import class_counts
from densevit.models.classification.base import BaseClassifier
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.graph import Graph


class ExportedModel(BaseClassifier):
    outputs, settings = ("logits",), ()

    def __init__(self, file: ExportedFile, config: Config, data_preprocessor: dict | None) -> None:
        super().__init__(class_counts(config)[0][2], 0.0, None, data_preprocessor)
        self.graph = Graph(file)

    def head_logits(self, images: Tensor) -> list[Tensor]:
        return [self.graph(images, self.data_preprocessor)["logits"]]
