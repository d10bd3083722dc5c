"""mmseg's EncoderDecoder, predicting label maps without full-size logits."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from mmengine.structures import PixelData
from mmseg.models import segmentors
from mmseg.models.decode_heads.decode_head import BaseDecodeHead
from mmseg.structures import SegDataSample
from mmseg.utils import OptSampleList, SampleList
from torch import Tensor
from torch.nn import functional as F

from densevit.errors import UserError, unknown_name
from densevit.models.segmentation.sliding_windows import Windows, label_maps
from densevit.ops.resized_argmax import resized_logits
from densevit.registry import MODELS

KEPT_WINDOWS = 32  # beyond this, the coarse logits are dropped as they are used


@MODELS.register_module()
class EncoderDecoder(segmentors.EncoderDecoder):
    """Gives mmseg's `pred_sem_seg`, whole or by sliding windows. `seg_logits` are computed when read."""

    def predict(self, inputs: Tensor, data_samples: OptSampleList = None) -> SampleList:
        if not self._has_ordinary_head() or self.out_channels == 1:
            return super().predict(inputs, data_samples)
        samples = data_samples or [SegDataSample(metainfo=dict(ori_shape=inputs.shape[2:])) for _ in inputs]
        windows = self._windows(inputs)
        strips: Callable[[], Iterable[Tensor]] = partial(self._strips, inputs, windows)
        if len(windows.tops) * len(windows.lefts) <= KEPT_WINDOWS:
            strips = list(strips()).copy
        metas = [sample.metainfo for sample in samples]
        for index, labels in enumerate(label_maps(strips(), windows, metas)):
            samples[index].pred_sem_seg = PixelData(data=labels[None])
            samples[index].seg_logits = LazyPixels(
                partial(_full_logits, strips, windows, metas[index], index)
            )
        return samples

    def exported(self, images: Tensor) -> dict[str, Tensor]:
        """Labels at the input's size, and logits at the head's."""
        head = self.decode_head
        if not self._has_ordinary_head():
            raise UserError(f"{type(head).__name__} predicts in a way of its own. Add --backbone-only.")
        logits = self._forward(images)
        full = F.interpolate(logits, images.shape[2:], mode="bilinear", align_corners=self.align_corners)
        labels = (full[:, 0].sigmoid() > head.threshold).long() if self.out_channels == 1 else full.argmax(1)
        return dict(labels=labels, logits=logits)

    def _has_ordinary_head(self) -> bool:
        head = type(self.decode_head)
        return (
            head.predict is BaseDecodeHead.predict and head.predict_by_feat is BaseDecodeHead.predict_by_feat
        )

    def _windows(self, inputs: Tensor) -> Windows:
        size, settings = inputs.shape[2:], self.test_cfg or {}
        mode = settings.get("mode", "whole")
        if mode not in ("whole", "slide"):
            raise unknown_name("test_cfg mode", mode, ("whole", "slide"))
        if mode == "slide" and not {"crop_size", "stride"} <= settings.keys():
            raise UserError("Sliding windows need model.test_cfg.crop_size and .stride, each a pair.")
        crop, stride = (settings["crop_size"], settings["stride"]) if mode == "slide" else (size, size)
        return Windows(size, crop, stride, self.align_corners)

    def _strips(self, inputs: Tensor, windows: Windows) -> Iterator[Tensor]:
        """The coarse logits of each row of windows, side by side."""
        height, width = windows.crop
        for top in windows.tops:
            crops = (inputs[:, :, top : top + height, left : left + width] for left in windows.lefts)
            yield torch.cat([self._forward(crop) for crop in crops], dim=3)


@torch.no_grad()
def _full_logits(strips: Callable[[], Iterable[Tensor]], windows: Windows, meta: dict, index: int) -> Tensor:
    parts = [strip[index] for strip in strips()]
    return resized_logits(torch.cat(parts, dim=1), *windows.matrices(parts[0], meta))


class LazyPixels(PixelData):
    """PixelData whose `data` is computed on first use, as by test-time augmentation or a custom metric."""

    _compute: Callable[[], Tensor] | None = None

    def __init__(self, compute: Callable[[], Tensor] | None = None, **fields: Any) -> None:
        super().__init__(**fields)
        self.__dict__["_compute"] = compute

    def __getattr__(self, name: str) -> Tensor:
        if name != "data" or self._compute is None:
            raise AttributeError(name)
        return self._computed().data

    def __reduce__(self) -> tuple:
        return PixelData, (), vars(self._computed())

    def keys(self) -> list[str]:
        return PixelData.keys(self._computed())

    def to_dict(self) -> dict[str, Tensor]:
        """The evaluator calls this on every prediction, so the dict is lazy too."""
        return _LazyDict(self)

    def _computed(self) -> "LazyPixels":
        if compute := self.__dict__.pop("_compute", None):
            self.data = compute()
        return self


class _LazyDict(dict[str, Tensor]):
    def __init__(self, pixels: LazyPixels) -> None:
        self.pixels = pixels

    def __missing__(self, key: str) -> Tensor:
        return dict(PixelData.items(self.pixels))[key]
