"""Object detection and instance segmentation, on mmdet."""

import re
from functools import partial
from typing import Any, ClassVar

import cv2
import numpy as np
import torch
from mmengine import Config
from mmengine.structures import BaseDataElement, InstanceData
from mmengine.utils import to_2tuple
from torch import Tensor

from densevit.configure.overrides import datasets_in, dicts_in, split_datasets
from densevit.configure.parts import steps_for_testing, test_set_of, type_name
from densevit.data.discovery.meanings import sided_names
from densevit.errors import UserError
from densevit.models.build import model_class
from densevit.tasks.base import Recipe, Size, Task
from densevit.tasks.detection.coco_data import adapt_detector, check_objects, predicts_masks, use_objects
from densevit.tasks.detection.coco_results import CocoResults
from densevit.tasks.detection.comparing import compare_objects
from densevit.tasks.detection.detections import Detections, Mask, detect_in_windows
from densevit.tasks.detection.tiles import as_instances, detect_in_tiles, is_tiled, object_sizes, set_tiles
from densevit.tasks.drawing import Overlay
from densevit.tasks.results import Naming

OBJECTS = 7  # COCO's mean per image
# Detectors give every mask at the image's size. Above this many pixels they are asked for smaller ones,
# which still have more detail than the model's input.
MASK_PIXELS = 1920 * 1200
# They resize their whole input's masks to the image.
_STRETCH_MASKS = ("SOLO", "SOLOv2", "CondInst", "BoxInst", "YOLACT", "MaskFormer", "Mask2Former")
_KEEPS_SIZE = re.compile(r"(Load|Filter)Annotations|RandomFlip|PhotoMetricDistortion|Pack.*")


class DetectionTask(Task):
    name = "detection"
    # AdamW as in the Swin and MPViT papers
    recipe = Recipe(20_000, 50, (4, 8, 16), adamw=(1e-4, 0.05), detail=(16, 22))
    metric, points = "mAP", 100
    scores: ClassVar = {"bbox_mAP": "box AP", "segm_mAP": "mask AP"}
    records = CocoResults
    find_data = staticmethod(use_objects)
    adapt_to_labels = staticmethod(adapt_detector)
    extents = staticmethod(object_sizes)
    set_tiles = staticmethod(set_tiles)
    check = staticmethod(check_objects)
    compare = staticmethod(compare_objects)
    in_windows = staticmethod(detect_in_windows)

    def varying_sizes(self, training: bool) -> bool:
        return True

    def trains_at_one_size(self, config: Config) -> bool:
        """A model says by `fixed_counts` that it has as many proposals or queries for every image."""
        sizes = {_final_size(each.get("pipeline")) for each in split_datasets(config, "train")}
        is_resized_again = any(part.get("batch_augments") for part in dicts_in(config.model))
        has_fixed_counts = getattr(model_class(config, config.model), "fixed_counts", False)
        return has_fixed_counts and len(sizes) == 1 and None not in sizes and not is_resized_again

    def predicts_classes(self, model: dict[str, Any]) -> bool:
        return not model.get("rpn_head") or bool(model.get("roi_head"))  # or else it stops at proposals

    def usual_size(self, config: Config) -> Size:
        return _final_size(test_set_of(config).get("pipeline")) or (800, 1216)

    def random_labels(self, random: np.random.Generator, size: Size, classes: int) -> BaseDataElement:
        from mmdet.structures import DetDataSample
        from mmdet.structures.bbox import HorizontalBoxes
        from mmdet.structures.mask import BitmapMasks

        boxes = random_boxes(random, OBJECTS, size)
        y, x = np.ogrid[: size[0], : size[1]]
        ellipses = [
            ((2 * x - x1 - x2) / (x2 - x1)) ** 2 + ((2 * y - y1 - y2) / (y2 - y1)) ** 2 <= 1
            for x1, y1, x2, y2 in boxes
        ]
        objects = InstanceData(
            bboxes=HorizontalBoxes(boxes),
            labels=torch.from_numpy(random.integers(classes, size=OBJECTS)),
            masks=BitmapMasks(np.array(ellipses, dtype=np.uint8), *size),
        )
        return DetDataSample(gt_instances=objects, ignored_instances=objects[:0])

    def draw_labels(self, overlay: Overlay, sample: Any, zoom: float, naming: Naming) -> None:
        for field, suffix in (("ignored_instances", " (crowd)"), ("gt_instances", "")):
            objects = sample.get(field, {})
            for index, label in enumerate(objects.labels.tolist() if "labels" in objects else ()):
                if "masks" in objects and ("has_mask" not in objects or objects.has_mask[index]):
                    inside = overlay.resized(objects.masks[index].to_ndarray()[0].astype(np.uint8))
                    overlay.tint(inside, 0, 0, overlay.shade(naming.palette[label]))
                corners = np.asarray(objects.bboxes[index].numpy()).reshape(4)
                overlay.frame(corners * zoom, naming.classes[label], naming.palette[label], suffix)

    def mend(self, config: Config) -> None:
        pads = "Pad" in map(type_name, steps_for_testing(config))
        if pads and (name := type_name(config.get("model") or {})) in _STRETCH_MASKS:
            raise UserError(
                f"{name} would squeeze the test pipeline's padding into its masks. Remove Pad, and set "
                "model.data_preprocessor.pad_size_divisor."
            )

    def set_tta(self, config: Config) -> None:
        """A config that has no augmentations gets flips."""
        if "TiledView" in map(type_name, steps_for_testing(config)):
            raise UserError("This model is tested in tiles, which --tta cannot merge. Drop it.")
        if "tta_pipeline" not in config:
            dataset = datasets_in(config.test_dataloader)[0]
            if sided := sided_names((dataset.get("metainfo") or {}).get("classes", ())):
                raise UserError(f"--tta mirrors images, which would change the class {sided[0]!r}. Drop it.")
            *loading, pack = dataset["pipeline"]
            if "meta_keys" in pack:
                pack = dict(pack, meta_keys=(*pack["meta_keys"], "flip", "flip_direction"))
            flips = [dict(type="RandomFlip", prob=prob) for prob in (0.0, 1.0)]
            at = [*map(type_name, loading), "Pad"].index("Pad")
            rest = [[step] for step in (*loading[at:], pack)]
            config.tta_pipeline = [*loading[:at], dict(type="TestTimeAug", transforms=[flips, *rest])]
            caps = [metric.get("max_detections", 100) for metric in dicts_in(config.get("test_evaluator"))]
            merging = dict(nms=dict(type="nms", iou_threshold=0.5), max_per_img=max(caps, default=100))
            config.setdefault("tta_model", dict(type="DetTTAModel", tta_cfg=merging))
        names = [*map(type_name, dicts_in(config.tta_pipeline)), "Pad"]
        if "RandomFlip" in names[names.index("Pad") :]:
            raise UserError(
                "tta_pipeline flips a padded image, which shifts its boxes. Put Pad after the flip."
            )
        if config.get("tta_model", {}).get("type") == "DetTTAModel" and predicts_masks(config.model):
            raise UserError("mmdet merges augmented boxes but not masks. Test this model without --tta.")
        super().set_tta(config)

    def step_in_tiles(self, model: Any, batch: Any) -> list[Any]:
        """Stands in for `test_step`, with the very code that predicts an image."""
        batch = model.data_preprocessor(batch, False)
        for inputs, sample in zip(batch["inputs"].split(1), batch["data_samples"], strict=True):
            found = detect_in_tiles(partial(self.predict, model, naming=Naming((), ())), inputs, sample)
            sample.pred_instances = as_instances(found)
        return batch["data_samples"]

    def predict(
        self, model: Any, inputs: Tensor, samples: list[Any], naming: Naming, probabilities: bool = False
    ) -> list[Detections]:
        from densevit.tasks.detection.padded_tiles import predictions

        if is_tiled(samples[0]):
            pairs = zip(inputs.split(1), samples, strict=True)
            return [detect_in_tiles(partial(self.predict, model, naming=naming), *pair) for pair in pairs]
        scales = [*map(_limit_masks, samples)]
        found = predictions(model, inputs, samples)
        if found[0] is None:
            raise UserError(
                f"This {type(model).__name__} gives no boxes or instance masks, so it cannot be used."
            )
        return [_detections(each, *scale, naming) for each, scale in zip(found, scales, strict=True)]


def _limit_masks(sample: Any) -> tuple[np.ndarray, np.ndarray]:
    """Makes a large image's sample that of a smaller one. Returns its width and height, and their growth."""
    size = np.array(sample.ori_shape[::-1])
    canvas = np.ceil(size * min(1, (MASK_PIXELS / size.prod()) ** 0.5)).astype(int)
    growth = size / canvas
    scale = np.multiply(sample.get("scale_factor", (1, 1)), growth)
    sample.set_metainfo(dict(ori_shape=tuple(canvas[::-1].tolist()), scale_factor=tuple(scale.tolist())))
    return size, growth


def _detections(found: Any, size: np.ndarray, growth: np.ndarray, naming: Naming) -> Detections:
    boxes = getattr(found.bboxes, "tensor", found.bboxes).float().cpu().numpy()
    boxes = (boxes * np.tile(growth, 2)).clip(0, np.tile(size, 2)).astype(np.float32)
    labels, scores, masks = found.labels.cpu().numpy(), found.scores.float().cpu().numpy(), None
    if "masks" in found:
        masks = [_cut_out(m, size, growth) for m in torch.as_tensor(found.masks).bool().cpu().numpy()]
        if not boxes.any():  # SOLO and its kin find masks alone
            corners = [(m.left, m.top, m.left + m.width, m.top + m.height) for m in masks]
            boxes[:] = np.reshape(corners, (-1, 4))
    result = Detections(naming.classes, naming.palette, labels, scores, boxes, masks, naming.threshold)
    return result[np.argsort(-scores, kind="stable")]


def _final_size(pipeline: Any) -> Size | None:
    """The one size that the pipeline gives every image, if it plainly has one."""
    steps = [step for step in pipeline or () if not _KEEPS_SIZE.fullmatch(type_name(step))]
    last = steps[-1] if steps else {}
    if type_name(last) == "Resize" and last.get("scale") and not last.get("keep_ratio"):
        width, height = to_2tuple(last["scale"])
        return height, width
    return (
        tuple(to_2tuple(last["crop_size"]))
        if type_name(last) == "RandomWindow" and last.get("crop_size")
        else None
    )


def random_boxes(random: np.random.Generator, count: int, size: Size) -> np.ndarray:
    """x1, y1, x2, y2, with sides from 3% to 60% of the image's."""
    extent = np.array(size[::-1])
    scales = np.exp(random.uniform(np.log(0.03), np.log(0.6), (count, 1)))
    sides = scales * random.uniform(0.7, 1.4, (count, 2))
    corner = random.uniform(0, 1 - sides)
    return np.hstack([corner * extent, (corner + sides) * extent]).astype(np.float32)


def _cut_out(whole: np.ndarray, size: np.ndarray, growth: np.ndarray) -> Mask:
    x, y, across, down = cv2.boundingRect(whole.view(np.uint8))
    left, top, right, bottom = np.rint(np.tile(growth, 2) * (x, y, x + across, y + down)).astype(int).tolist()
    stored = whole[y : y + down, x : x + across].copy()
    return Mask((int(size[1]), int(size[0])), left, top, right - left, bottom - top, stored)


TASK = DetectionTask()
