"""The pipeline steps that read an image and its mask."""

from collections.abc import Mapping
from typing import Any

import cv2
from mmcv.transforms import BaseTransform

from densevit.data.image_kind import ImageKind
from densevit.data.images import read_image
from densevit.data.masks import read_mask
from densevit.errors import UserError
from densevit.registry import TRANSFORMS


@TRANSFORMS.register_module(["LoadImage", "LoadImageFromFile"])
class LoadImage(BaseTransform):
    """Reads `img_path` into `img`, unless the sample already has one. `kind` has ImageKind's fields.

    The hosts' inferencers look for the second name, which is ours in a step with `_scope_="densevit"`.
    """

    def __init__(self, kind: Mapping[str, Any] | None = None) -> None:
        self.kind = ImageKind.of(kind)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "img" not in results:
            results["img"] = read_image(results["img_path"], self.kind, results.get("is_checked", False))
        results["img_shape"] = results["ori_shape"] = results["img"].shape[:2]
        return results


@TRANSFORMS.register_module(["InferencerLoader", "LoadImageFromNDArray"])
class InferencerLoader(LoadImage):
    """What mmseg's tools put in the place of that step. It takes a path, a BGR array, or a dict with one."""

    def transform(self, results: Any) -> dict[str, Any]:
        if not isinstance(results, dict):
            results = dict(img_path=results) if isinstance(results, str) else dict(img=results)
        if self.kind and "img" in results:
            raise UserError("This model has an image_kind. Give a file's path, or use densevit.Predictor.")
        return super().transform(dict(img_path=None) | results)


@TRANSFORMS.register_module()
class LoadMask(BaseTransform):
    """Reads a SegDataset's mask or polygons into `gt_seg_map`. A sample with neither passes unchanged."""

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        if "drawing" in results:
            results.update(gt_seg_map=results["drawing"].draw(), seg_fields=["gt_seg_map"])
        elif "seg_map_path" in results:
            if "label_table" not in results:
                raise UserError("densevit.LoadMask needs densevit.SegDataset. Others use LoadAnnotations.")
            results["gt_seg_map"] = read_mask(results["seg_map_path"], results["label_table"])
            if size := results.get("mask_size"):
                results["gt_seg_map"] = cv2.resize(
                    results["gt_seg_map"], size, None, 0, 0, cv2.INTER_NEAREST_EXACT
                )
            results["seg_fields"] = ["gt_seg_map"]
        return results
