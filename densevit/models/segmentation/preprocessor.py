"""mmseg's data preprocessor, on the whole batch at once and without a wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from mmseg.models import data_preprocessor
from torch import Tensor

from densevit.checkpoints.normalisation import reads_rgb
from densevit.errors import UserError
from densevit.mmcv_ops import is_compiled
from densevit.ops.upload import upload
from densevit.registry import MODELS

Size = tuple[int, ...]


@MODELS.register_module()
class SegDataPreProcessor(data_preprocessor.SegDataPreProcessor):
    """Gives mmseg's values, with the images channels-last. Labels may come as bytes, and leave as int64."""

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        data = self.cast_data(data)
        samples = data.get("data_samples")
        sizes = [image.shape[1:] for image in data["inputs"]]
        if not training and len(set(sizes)) > 1:
            raise UserError(
                "The images of a validation or test batch differ in size. Set its batch_size to 1."
            )
        rule = dict(size=self.size, size_divisor=self.size_divisor) if training else self.test_cfg or {}
        size = _padded_size(sizes, rule.get("size"), rule.get("size_divisor"))
        images = self._images(data["inputs"], sizes, size)
        for sample, own in zip(samples or (), sizes, strict=False):
            padding: Size = (0, size[1] - own[1], 0, size[0] - own[0])
            if training:
                sample.set_metainfo(dict(img_shape=own, pad_shape=None, padding_size=padding))
            elif rule:  # on top of any by the pipeline
                padding = tuple(np.add(padding, sample.get("img_padding_size", 0)).tolist())
                sample.set_metainfo(dict(img_padding_size=padding, pad_shape=images.shape[2:]))
        if training:
            for name in ("gt_sem_seg", "gt_edge_map", "gt_depth_map"):
                if having := [sample for sample in samples if name in sample]:
                    self._pad_maps(having, name)
            if self.batch_augments is not None:
                images, samples = self.batch_augments(images, samples)
        return dict(inputs=images, data_samples=samples)

    def _images(self, parts: Sequence[Tensor], sizes: list[Size], size: Size) -> Tensor:
        images = _stacked(parts, size, 0, torch.float32)
        if reads_rgb(self) and images.shape[1] == 3:
            images = images.flip(1)
        if self._enable_normalize:
            images = (images - self.mean).div_(self.std)
        for axis, (side, own) in enumerate(zip(size, np.array(sizes).T, strict=True)):
            if own.min() < side:  # pad_val is a normalised value
                outside = upload(np.arange(side) >= own[:, None], images.device)
                images.masked_fill_(outside[:, None].unsqueeze(3 - axis), self.pad_val)
        return images.contiguous() if is_compiled() else images  # mmcv's kernels read any layout as NCHW

    def _pad_maps(self, samples: list[Any], name: str) -> None:
        fields = [getattr(sample, name) for sample in samples]
        parts = [field.data for field in fields]
        _, right, _, below = samples[0].padding_size
        size = parts[0].shape[1] + below, parts[0].shape[2] + right
        dtype = torch.int64 if parts[0].dtype == torch.uint8 else parts[0].dtype
        padded = _stacked(parts, size, self.seg_pad_val, dtype)
        for sample, field, part in zip(samples, fields, padded, strict=True):
            del field.data  # or the new size would be refused
            field.data = part
            sample.set_field(size, "pad_shape", field_type="metainfo")


def _padded_size(sizes: list[Size], least: Size | None, divisor: int | None) -> Size:
    largest = map(max, zip(*sizes, least[-2:] if least else (0, 0), strict=True))
    return tuple(side + -side % (divisor or 1) for side in largest)


def _stacked(parts: Sequence[Tensor], size: Size, fill: float, dtype: torch.dtype) -> Tensor:
    """A channels-last [B, C, *size] that has each part, [C, h, w], in its top left corner."""
    if all(part.shape[1:] == size for part in parts):
        return torch.stack([part.permute(1, 2, 0) for part in parts]).to(dtype).permute(0, 3, 1, 2)
    batch = parts[0].new_full((len(parts), *size, len(parts[0])), fill, dtype=dtype).permute(0, 3, 1, 2)
    corners = [slot[:, : part.shape[1], : part.shape[2]] for slot, part in zip(batch, parts, strict=True)]
    torch._foreach_copy_(corners, list(parts))
    return batch
