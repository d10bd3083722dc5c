"""The config that the JSON files of a transformers folder or repository describe."""

from collections.abc import Mapping
from typing import Any

from densevit.checkpoints.reading import Source
from densevit.checkpoints.statements import repository_file
from densevit.configure.loading import load_config
from densevit.configure.parts import steps_for_testing, type_name
from densevit.data.coco import CocoDataset
from densevit.errors import UserError
from densevit.models.build import model_class
from densevit.trained.naming import listed_classes

# By transformers' class, the shipped config whose model then follows config.json.
SHIPPED = {
    "RfDetrForObjectDetection": "rfdetr_small_coco",
    "RfDetrForInstanceSegmentation": "rfdetr_seg_small_coco",
    "DetrForObjectDetection": "detr_r50_coco",
}


def described_config(source: Source) -> dict[str, Any] | None:
    """As plain data, which is a stranger's and has yet to be vetted. None if there is no config.json."""
    stated = repository_file(source, "config.json")
    if "model_type" not in stated:
        return None
    kind = " ".join(map(str, stated.get("architectures") or [stated["model_type"]]))
    if kind not in SHIPPED:
        raise UserError(
            f"{source} holds transformers' {kind[:80]}, and only {', '.join(SHIPPED)} can be used alone. "
            "For a backbone's weights, name a config first."
        )
    try:
        config = load_config(SHIPPED[kind], _classes(stated))
        model_class(config, config.model).follow_transformers(config.model, stated)
        table = config.model.backbone.get("image_size")
        size = repository_file(source, "preprocessor_config.json").get("size")
        if resizing := _resizing(size or (table and dict(height=table, width=table))):
            for step in steps_for_testing(config):
                step.update(resizing if type_name(step) == "Resize" else {})
            if "crop_size" in config:
                config.crop_size = resizing["scale"]
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise UserError(
            f"The JSON files of {source} are not as transformers writes them ({type(error).__name__}: "
            f"{error}). Save the model again, or name a config first."
        ) from error
    return {key: value for key, value in config.to_dict().items() if key != "train_dataloader"}


def _classes(stated: Mapping[str, Any]) -> dict[str, Any]:
    """Options for a COCO config."""
    by_id = stated.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}  # transformers omits its default
    if len(names := listed_classes(by_id)) < len(by_id):
        return dict(metainfo={key: CocoDataset.benchmark()[key] for key in ("classes", "palette")})
    return {"model.num_classes": len(names), "metainfo": dict(classes=names)}


def _resizing(size: Any) -> dict[str, Any]:
    """The options of `Resize` for an image processor's `size`. Older files give DETR's as one number."""
    if not isinstance(size, Mapping):
        return {}
    if size.get("height"):
        return dict(scale=(int(size["width"]), int(size["height"])), keep_ratio=False)
    return dict(scale=(int(size.get("longest_edge") or 10**6), int(size["shortest_edge"])), keep_ratio=True)
