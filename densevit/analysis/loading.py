"""From a MODEL of the command line to a model with its data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.dataset import BaseDataset

from densevit.adapt.checks import check_config
from densevit.analysis.subject import Subject, build_dataset
from densevit.checkpoints.filling import load_backbone
from densevit.checkpoints.format import check_classes
from densevit.checkpoints.normalisation import adopt_normalisation
from densevit.checkpoints.reading import mirrored
from densevit.configure.loading import shipped_configs
from densevit.configure.parts import require_parts
from densevit.data.cifar import find_cifar
from densevit.data.discovery.links import find_links
from densevit.data.discovery.roles import roles_of
from densevit.data.images import list_images
from densevit.data.sources.patterns import files_in
from densevit.engine.hardware.device import to_device
from densevit.errors import UserError, unknown_name
from densevit.models.backbones import catalogue, create_backbone
from densevit.models.build import build_model, building
from densevit.models.classification.timm_classifier import import_timm
from densevit.runtimes.file import is_export
from densevit.tasks.classification.class_data import find_class_folders
from densevit.trained import ModelFile, load_trained, open_model

TIMM = "hf:timm/"
RECIPE = "deit_small_imagenet"  # lends a model without a config its pipelines, loss and weight decay
FORMS = f"A MODEL is a model's file, CONFIG=WEIGHTS, BACKBONE=WEIGHTS, BACKBONE or {TIMM}NAME."


def split_model(text: str) -> tuple[str, str]:
    """The name and the weights, which are the same for a model that says what it is. Paths may hold = too."""
    name, separator, weights = text.partition(".py=" if ".py=" in text else "=")
    name += separator.removesuffix("=")
    if weights and not Path(text).is_file():
        return name, weights
    if name in catalogue():
        family, arch = catalogue()[name]
        if arch not in family.imagenet:
            raise UserError(f"{name} has no published weights. Write {name}=WEIGHTS.")
        return name, mirrored(family.imagenet[arch].source)
    if Path(text).suffix not in ("", ".py") or text.startswith("hf:"):
        return text, text
    if name in shipped_configs() or name.endswith(".py"):
        raise UserError(f"The config {name} needs its weights. Write {name}=WEIGHTS, with no spaces.")
    raise UserError(f"{unknown_name('model', name, catalogue())}\n{FORMS}")


def load_subject(
    text: str,
    data_root: str | Path | None = None,
    device: torch.device | str = "cpu",
    options: Mapping[str, Any] | None = None,
    **sampling: Any,
) -> Subject:
    """`options` change the config. `sampling` is `Subject`'s images, batch_size and seed."""
    name, weights = split_model(text)
    if name in catalogue() or name.startswith(TIMM):
        if not data_root:
            raise UserError(
                f"{name} has no config to name its data. Give a folder of images with --data-root."
            )
        config, file = open_model(RECIPE, weights, data_root=data_root)
        model, test_set, unscored = _bare(name, file, config, options or {})
    elif name == weights or name.endswith(".py") or name in shipped_configs() or Path(name).is_file():
        named = None if name == weights else name
        config, file = open_model(named, weights, options, data_root, with_data=True)
        (model, test_set), unscored = _configured(file, config), None
    else:
        raise unknown_name("config or backbone", name, [*shipped_configs(), *catalogue()])
    model = to_device(model, torch.device(device)).eval()
    return Subject(text, config, weights, model, test_set, unscored, **sampling)


def _configured(file: ModelFile, config: Config) -> tuple[Any, Any]:
    for part in ("dataloader", "evaluator"):
        config[f"test_{part}"] = config.get(f"test_{part}") or config.get(f"val_{part}")
    require_parts(config, "test_dataloader")
    if is_export(file):
        raise UserError(f"{file} is an export, whose layers cannot be studied. Give its checkpoint.")
    trained = load_trained(config, file)
    for loader in ("train_dataloader", "test_dataloader"):  # the file may read its images in another way
        config[loader] = trained.config.get(loader)
    check_config(config, ["test"])
    test_set = build_dataset(config, config.test_dataloader.dataset)
    check_classes(trained.meta, file, test_set.metainfo.get("classes"))
    return trained.model, test_set


def _bare(
    name: str, file: ModelFile, config: Config, options: Mapping[str, Any]
) -> tuple[Any, Any, str | None]:
    """A classifier. Features need neither its head nor labels, so it may do without them."""
    unlabelled = _use_folder(config)
    classes = None if unlabelled else build_dataset(config, config.test_dataloader.dataset).classes
    if classes:
        config.model.num_classes = len(classes)
    (_use_timm if name.startswith(TIMM) else _use_backbone)(name, config)
    config.merge_from_dict(dict(options))
    root, test = Path(config.data_root), config.test_dataloader.dataset
    test_set = _Images(root, test.pipeline) if unlabelled else build_dataset(config, test)
    model, unscored = _classifier(config, name, file, classes)
    if unlabelled or unscored:
        links = [link for link in find_links(str(root), files_in(str(root))) if link.format == "masks"]
        if links:  # in a segmentation set, masks must not pass for images
            roles = roles_of(link.image_folder for link in links)
            held = [link for link in links if roles.get(link.image_folder, "-")[0] == "val"]
            paths = {root / image for link in held or links for image, _ in link.pairs}
            test_set = _Images(root, test.pipeline, sorted(paths))
    return model, test_set, unlabelled or unscored


def _classifier(
    config: Config, name: str, file: ModelFile, classes: Sequence[str] | None
) -> tuple[Any, str | None]:
    """The model, and why it does not classify these classes, if it does not."""
    checkpoint = file.checkpoint  # a missing file is no missing head
    try:
        trained = load_trained(config, file)
    except UserError:
        if name.startswith(TIMM):
            raise
        with building("model"):
            model = build_model(config)
        model.backbone = create_backbone(name)
        load_backbone(model.backbone, file, checkpoint)
        adopt_normalisation(model, file, checkpoint)
        return model, f"The weights hold no classifier for the data's {model.num_classes} classes."
    model = trained.model
    if classes and model.num_classes != len(classes):
        return model, f"The model has {model.num_classes} classes, and the data {len(classes)}."
    try:
        check_classes(trained.meta, file, classes)
    except UserError as error:
        return model, str(error)
    return model, None


def _use_folder(config: Config) -> str | None:
    """Points the config at class folders or CIFAR. Returns why not, if the folder holds neither."""
    root = Path(config.data_root)
    common: dict[str, Any] = dict(type="densevit.CIFAR", data_root=str(root))
    splits = dict(train=["train"], test=["test"])
    try:
        if not find_cifar(root):
            source, common = find_class_folders(root, [])
            splits = source.splits
    except UserError as error:
        return f"The images have no class labels that can be used: {str(error).strip().splitlines()[0]}"
    train = splits["train"][0]
    test = next(splits[role][0] for role in ("val", "test", "train") if role in splits)
    # A lone split is what gets tested. Unless it is the training one, nothing says what the model has seen.
    is_training = train != test or test.lower().startswith("train")
    config.train_dataloader.dataset.update(common, split=train if is_training else "train")
    config.test_dataloader.dataset.update(common, split=test)
    return None


def _use_backbone(name: str, config: Config) -> None:
    family, arch = catalogue()[name]
    config.model.backbone = dict(type=f"densevit.{family.__name__}", arch=arch)
    if published := family.imagenet.get(arch):
        config.model.data_preprocessor.update(mean=published.mean, std=published.std)


def _use_timm(name: str, config: Config) -> None:
    timm, name = import_timm(name), name.removeprefix(TIMM)
    if name not in (known := timm.list_pretrained()):
        raise unknown_name("timm model", name, known)
    own = timm.get_pretrained_cfg(name)
    preprocessor = config.model.data_preprocessor
    del config.model["backbone"], preprocessor["mean"], preprocessor["std"]
    config.model.update(type="densevit.TimmClassifier", name=name, num_classes=own.num_classes)
    config.train_dataloader.dataset.pipeline[1].update(size=own.input_size[-1])
    config.test_dataloader.dataset.pipeline[1].update(
        size=own.input_size[-1],
        crop=min(own.crop_pct, 1) if own.crop_mode == "center" else None,
        interpolation=own.interpolation,
    )


class _Images(BaseDataset):
    """Images without labels: by default all those under a folder."""

    def __init__(self, folder: Path, pipeline: list[dict[str, Any]], paths: Sequence[Path] = ()) -> None:
        self.paths = paths or list_images(folder)
        if not self.paths:
            raise UserError(f"There are no images in {folder}. Give their folder with --data-root.")
        super().__init__(pipeline=pipeline, test_mode=True)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [dict(img_path=str(path)) for path in self.paths]
