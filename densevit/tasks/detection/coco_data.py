"""Adapts a detection config to data with objects, and checks the two against each other."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmengine import Config

from densevit.configure.overrides import datasets_in, dicts_in, is_pretrained, set_pretrained
from densevit.configure.parts import replace_steps, type_name
from densevit.data.checked import INIT
from densevit.data.coco import CocoDataset
from densevit.data.coco_file import BOXED, MOST_BOXED
from densevit.data.discovery.meanings import as_instances, object_classes
from densevit.data.discovery.proposal import Stated, propose
from densevit.data.discovery.splits import settle_splits
from densevit.data.findings import Findings
from densevit.data.sources.samples import pair_source
from densevit.errors import UserError
from densevit.models.build import model_class
from densevit.tasks.base import FoundData, Split, datasets_of

_MOST_MASK_BYTES = 2**28  # LoadAnnotations draws each object at the full size of its image
_META_KEYS = ("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")
_READ_HAS_MASK = {"densevit.StandardRoIHead", "densevit.LightDetector", "densevit.RFDETR"}


def predicts_masks(model: dict[str, Any]) -> bool:
    return any(part.get("mask_head") or part.get("panoptic_head") for part in dicts_in(model))


def detection_caps(model: dict[str, Any]) -> list[tuple[dict[str, Any], str]]:
    """Each dict and key that limits how many objects an image can yield."""
    keys = ("max_per_img", "nms_pre", "num_queries")
    return [(part, key) for part in dicts_in(model) for key in keys if part.get(key, 0) > 0]


def use_objects(config: Config, root: Path, stated: Stated, changes: list[str]) -> FoundData:
    source = as_instances(str(root), propose(str(root), stated, False, changes), stated, False, changes)
    classes = object_classes(str(root), source, changes)
    is_coco = tuple(classes) == tuple(CocoDataset.benchmark()["classes"])
    is_published = is_coco and source.format == "coco" and "val" in source.roles
    source = replace(source, keep_copies=is_published)
    source = settle_splits(str(root), source, pair_source(str(root), source), changes)
    names = {} if is_coco else dict(metainfo=dict(classes=classes))
    datasets = datasets_of(source, type="densevit.CocoDataset", data_root=str(root), **names)
    if rules := datasets_in(config.train_dataloader)[0].get("filter_cfg"):
        if is_coco:
            datasets["train"]["filter_cfg"] = rules
        else:
            changes.append("Images without objects are kept.")
    replace_steps(config, LoadImageFromFile="densevit.LoadImage")
    [validation] = datasets_in(config.val_dataloader)
    *steps, pack = [step for step in validation["pipeline"] if step["type"] != "LoadAnnotations"]
    keys = tuple(dict.fromkeys((*pack.get("meta_keys", _META_KEYS), "objects")))
    validation["pipeline"] = [*steps, dict(pack, meta_keys=keys)]
    return datasets


def adapt_detector(config: Config, splits: list[Split], changes: list[str]) -> None:
    """Sets what depends on the objects: the mask head, the detection cap and the starting weights."""
    surveys = [split.survey for split in splits]
    if predicts_masks(config.model) and any(s.boxed > MOST_BOXED * s.amounts.total() for s in surveys):
        boxed, total = sum(s.boxed for s in surveys), sum(s.amounts.total() for s in surveys)
        _drop_masks(config)
        changes.append(f"{boxed:,} of {total:,} objects have no mask, so the model has no mask head.")
    if (
        predicts_masks(config.model)
        and surveys[0].most_mask_pixels > _MOST_MASK_BYTES
        and not surveys[0].encoded
    ):
        for step in dicts_in([config.train_dataloader, config.train_pipeline]):
            if step.get("with_mask"):
                step["poly2mask"] = False
        changes.append(
            "Masks stay polygons while loading (poly2mask=False), as bitmaps would fill the memory."
        )
    metric: dict[str, Any] = dict(
        type="densevit.CocoMetric", metric=["bbox", "segm"] if predicts_masks(config.model) else ["bbox"]
    )
    most = max(survey.most_objects for survey in surveys)
    if most > 100:
        metric["max_detections"] = cap = 50 * math.ceil(1.25 * most / 50)
        getattr(model_class(config, config.model), "make_room", _make_room)(config.model, cap)
        changes.append(f"An image has {most:,} objects, so up to {cap:,} are detected and scored.")
    config.val_evaluator = config.test_evaluator = metric
    _choose_weights(config, len(surveys[0].samples), changes)


def _make_room(model: dict[str, Any], objects: int) -> None:
    """For mmdet's detectors, which cannot say it themselves."""
    stages = [model.get(phase) or {} for phase in ("train_cfg", "test_cfg")]
    proposals = [stage.get(name) for stage in stages for name in ("rpn", "rpn_proposal")]
    for part, key in detection_caps(model):
        candidates = key == "nms_pre" or any(part is stage for stage in proposals)  # most are discarded
        part[key] = max(part[key], 4 * objects if candidates else objects)


def _drop_masks(config: Config) -> None:
    head = config.model.get("roi_head") or (config.model if config.model.get("mask_head") is True else {})
    if not head.get("mask_head") or "mask_iou_head" in head or "semantic_head" in head:
        raise UserError(
            f"The data has boxes without masks, and {config.model.type} needs masks. "
            "Start from a config such as mpvit_maskrcnn_coco or detr_r50_coco."
        )
    head.pop("mask_head")
    head.pop("mask_roi_extractor", None)
    for step in dicts_in(list(config.values())):
        step.update({key: False for key in ("with_mask", "pad_mask") if step.get(key)})


def _choose_weights(config: Config, images: int, changes: list[str]) -> None:
    model, backbone = config.model, config.model.get("backbone", {})
    kind = model_class(config, model)
    published = kind.published(model) if hasattr(kind, "published") else None
    if config.get("load_from") not in (None, published):
        return
    if published and images < 100_000:
        set_pretrained(config, published)
        changes.append(
            f"Training fine-tunes the COCO detector {config.load_from}; from scratch DETR needs far more "
            "data."
        )
        if "metainfo" in config:  # classes other than COCO's
            config.merge_from_dict(
                {f"optim_wrapper.paramwise_cfg.custom_keys.{kind.class_layer}.lr_mult": 50.0}
            )
            changes.append(
                "The new class layer barely learns at the recipe's rate, so it gets 50 times that."
            )
    elif any("num_queries" in part for part in dicts_in(model)) and images < getattr(
        kind, "needs_images", 10_000
    ):
        changes.append(
            "No COCO detector is published for this model, and DETR learns next to nothing from scratch on "
            f"{images:,} images. Start from detr_r50_coco or a Mask R-CNN config, or train with "
            "--pretrained WEIGHTS."
        )
    elif is_pretrained(backbone.get("init_cfg")):
        source = backbone["init_cfg"]["checkpoint"]  # "imagenet" also stands for DINOv2's
        named = "its published weights" if source == "imagenet" else f"the weights {source!r}"
        changes.append(f"The backbone starts from {named}.")


def check_objects(config: Config, splits: list[Split], findings: Findings) -> None:
    if not predicts_masks(config.model):
        findings.notes = {problem: items for problem, items in findings.notes.items() if BOXED not in problem}
    ours = [split for split in splits if isinstance(split.dataset, CocoDataset)]
    if boxed := [split for split in ours if split.name == "train" and split.survey.boxed]:
        _settle_boxed(config, boxed, findings)
    for split in ours:
        _check_detector(config, split, findings)
    for name in dict.fromkeys(split.name for split in ours):
        _check_joined(config, name, [split.dataset for split in ours if split.name == name], findings)


def _settle_boxed(config: Config, splits: list[Split], findings: Findings) -> None:
    """Writes into the config, where the Runner finds it, how objects without a mask avoid the mask loss."""
    parts = [*dicts_in(config.model)]
    is_mixed = any(type_name(part) == "MultiImageMixDataset" for part in dicts_in(config.train_dataloader))
    is_read = not is_mixed and any(part.get("type") in _READ_HAS_MASK for part in parts)
    ignores = predicts_masks(config.model) and not is_read
    assigners = [part for part in parts if ignores and type_name(part) == "MaxIoUAssigner"]
    for part in assigners:
        if part.get("ignore_iof_thr", -1) <= 0:
            part["ignore_iof_thr"] = 0.5  # or ignored instances would be learnt as the background
    flags = dict(ignore_boxed=ignores, skip_boxed=ignores and not assigners)
    for dataset in datasets_in(config.train_dataloader):
        if dataset["type"] == "densevit.CocoDataset":
            dataset.update({key: value for key, value in flags.items() if value or key in dataset})
    for split in splits if flags["skip_boxed"] else ():
        paths = [sample["img_path"] for sample in split.survey.samples if "has_boxed" in sample]
        cause = f"objects without a mask, which {config.model.type} would learn as the background"
        if len(paths) > len(split.survey.samples) / 2:
            findings.fault(f"Most training images have {cause}. Draw their masks, or use Mask R-CNN.", *paths)
        else:
            findings.note(f"Training images are left out for {cause}.", *paths)


def _check_detector(config: Config, split: Split, findings: Findings) -> None:
    survey = split.survey
    if predicts_masks(config.model) and survey.boxed > MOST_BOXED * survey.amounts.total():
        findings.fault(
            f"{split.dataset.place}: {survey.boxed:,} of {survey.amounts.total():,} objects have no "
            f"mask, but the model has a mask head. Use a detector without one. {INIT}"
        )
    loading = [step for step in split.dataset.pipeline.transforms if getattr(step, "with_mask", False)]
    if survey.encoded and not all(step.poly2mask for step in loading):
        findings.fault(
            f"{split.dataset.place}: {survey.encoded:,} objects have RLE masks, which LoadAnnotations "
            "ignores with poly2mask=False. Set it to True."
        )
    cap = min((part[key] for part, key in detection_caps(config.model)), default=survey.most_objects)
    if survey.most_objects > cap:
        findings.note(
            f"An image has {survey.most_objects} objects, and the model finds at most {cap}. {INIT}"
        )


def _check_joined(config: Config, name: str, datasets: list[Any], findings: Findings) -> None:
    """ConcatDataset wants equal metainfo, and ours holds each file's own category ids."""
    ids = {tuple(dataset.metainfo.get("category_ids", ())) for dataset in datasets}
    ignored = [part.get("ignore_keys") or () for part in dicts_in(config.get(f"{name}_dataloader"))]
    if len(ids) > 1 and not any("category_ids" in keys for keys in ignored):
        findings.fault(
            f"The {name} files differ in their category ids, which ConcatDataset refuses. Classes go by "
            "name, so give it ignore_keys=['category_ids']."
        )
