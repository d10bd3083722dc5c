"""An exported segmentor."""

from mmengine import Config
from mmseg.models import BaseSegmentor
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from torch import Tensor

from densevit.configure.parts import class_counts
from densevit.models.segmentation.segmentor import EncoderDecoder
from densevit.runtimes.file import ExportedFile
from densevit.runtimes.graph import Graph


class ExportedModel(EncoderDecoder):
    """Slides windows and resizes logits as the checkpoint's model does, so the graph's labels go unused."""

    outputs = ("logits",)
    settings = ("mode", "crop_size", "stride", "threshold", "size_divisor", "test_cfg")

    def __init__(self, file: ExportedFile, config: Config, data_preprocessor: dict | None) -> None:
        BaseSegmentor.__init__(self, data_preprocessor)
        self.graph = Graph(file, unused=["labels"])
        head = config.model.decode_head
        options = {key: head[key] for key in ("out_channels", "threshold", "align_corners") if key in head}
        self.decode_head = _Logits(1, 1, num_classes=class_counts(config)[0][2], **options)
        for name in ("num_classes", "out_channels", "align_corners"):
            setattr(self, name, getattr(self.decode_head, name))
        self.test_cfg = config.model.get("test_cfg") or {}

    def extract_feat(self, inputs: Tensor) -> Tensor:
        return self.graph(inputs, self.data_preprocessor)["logits"]


class _Logits(BaseDecodeHead):
    def forward(self, logits: Tensor) -> Tensor:
        return logits
