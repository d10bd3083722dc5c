"""Puts one of our backbones into any detection, segmentation or classification config."""

import copy
from collections.abc import Collection, Sequence
from typing import Any

from mmengine import Config
from mmengine.utils import to_2tuple
from torch.nn.modules.batchnorm import _BatchNorm

from densevit.adapt.head_swap import swap_head
from densevit.adapt.optimiser_swap import swap_optimiser
from densevit.adapt.probing import SIDE, Level, MetaInit, build_on_meta, output_levels
from densevit.adapt.rewiring import Incompatible, maps_read, rewire
from densevit.adapt.untying import untie
from densevit.configure.overrides import dicts_in, is_pretrained
from densevit.configure.parts import as_list, import_densevit
from densevit.errors import UserError, first_line
from densevit.models.backbones import create_backbone
from densevit.models.backbones.base import Backbone, Weights
from densevit.models.build import model_class
from densevit.tasks import task_of

Part = dict[str, Any]

# Necks that only change the strides of a backbone's maps. They go with the backbone that needed them.
RESAMPLERS = ("densevit.Pyramid", "densevit.Hypercolumns", "MultiLevelNeck", "Feature2Pyramid")
# Options that need compiled operations, or would download weights.
NO_EFFECT_ON_SHAPES = ("dcn", "plugins", "sac", "pretrained", "init_cfg")
PYRAMID_STRIDES = (4, 8, 16, 32)
DROP_PATH_RATE = 0.1


def swap_backbone(config: Config, name: str) -> list[str]:
    """Edits `config` to use the backbone `name`, and returns the changes. A refusal changes nothing."""
    with MetaInit():
        backbone = create_backbone(name)
    draft = copy.deepcopy(config)
    try:
        changes = _swap(draft, backbone)
    except Incompatible as reason:
        raise UserError(
            f"This config cannot take {name}: {reason}. "
            "Start from one with an ordinary backbone, such as a ResNet under FPN, UperNet or DeepLabV3+."
        ) from reason
    for key, value in draft.items():
        config[key] = value  # `update` would merge the old backbone's options into the new one
    return changes


def _swap(config: Config, backbone: Backbone) -> list[str]:
    outer = config.get("model") or {}
    model = outer.get("detector", outer)  # trackers and semi-supervised models wrap a detector
    if "type" not in (model.get("backbone") or {}):
        raise Incompatible("its model has no `backbone` with a `type`")
    old = model["backbone"]
    new: Part = dict(type=f"densevit.{type(backbone).__name__}", arch=backbone.arch)
    if old.get("in_channels", 3) != 3:
        new["in_channels"] = old["in_channels"]
    changes = [f"Backbone: {old['type']} -> {new['type']}, arch {backbone.arch!r}."]
    if task_of(config).dense:
        if (stride := backbone.out_strides[0]) & (stride - 1):  # patches of 14 fit no pyramid
            new["stride"] = 16
            with MetaInit():
                backbone = type(backbone)(arch=backbone.arch, stride=16)  # type: ignore[call-arg]
            changes.append(f"It resizes images by {stride}/16, so that its maps have stride 16.")
        changes += _adapt_input(config, model, new, backbone)
        changes += untie(model)
        changes += _connect(config, model, new, backbone)
    elif backbone.takes_one_size:
        views = [
            step for step in dicts_in(config.train_dataloader) if step.get("type") == "densevit.TrainView"
        ]
        new["image_size"] = (views[0].get("size", 224),) * 2 if views else (224, 224)
    changes += _regularise(old, new, backbone)
    changes += _set_weights(config, model, new, backbone)
    model["backbone"] = new
    changes += swap_head(model, config.default_scope)
    changes += swap_optimiser(config, backbone)
    import_densevit(config)
    return changes


def _connect(config: Config, model: Part, new: Part, backbone: Backbone) -> list[str]:
    """Chooses the stages that stand in for the old outputs, and rewires what reads them."""
    if getattr(model_class(config, model), "reads_last_map", False):
        new["out_indices"] = (-1,)
        model.pop("in_channels", None)
        return []
    if getattr(model_class(config, model), "reads_any_maps", False):
        return []
    scope, necks = config.default_scope, as_list(model.get("neck"))
    dropped = necks.pop(0) if necks and necks[0]["type"] in RESAMPLERS else None
    old = _old_levels(model, dropped, scope)
    strides = [level.stride for level in old]
    groups = _stages_for(strides, backbone)
    widths = [sum(backbone.out_channels[stage] for stage in group) for group in groups]
    new["out_indices"] = stages = tuple(sorted(set().union(*groups)))

    changes = [f"Removed the neck {dropped['type']}, which served the old backbone."] if dropped else []
    changes += rewire(model, necks, old, list(map(Level, widths, strides)), scope)
    read = {stage for index in maps_read(model, necks, len(old)) for stage in groups[index]}
    if _trained_weights(backbone, new, read) < _trained_weights(backbone, new, stages):
        config.find_unused_parameters = True
        changes.append("Nothing reads some of its outputs, so several GPUs need find_unused_parameters=True.")
    if (own := [backbone.out_strides[stage] for stage in stages]) != strides:
        if len(set(backbone.out_strides)) == 1:
            neck = dict(type="densevit.Pyramid", in_channels=widths, in_stride=own[0], out_strides=strides)
        else:
            neck = dict(type="densevit.Hypercolumns", groups=[list(map(stages.index, g)) for g in groups])
        necks.insert(0, neck)
        changes.append(f"Added the neck {neck['type']}, which turns strides {own} into {strides}.")
    if necks or dropped:
        model["neck"] = necks if len(necks) > 1 else next(iter(necks), None)
    return changes


def _trained_weights(backbone: Backbone, new: Part, stages: Collection[int]) -> int:
    """How many tensors would train if it returned these stages. An output may have a norm of its own."""
    options: Part = {key: new[key] for key in ("arch", "output_norm") if key in new}
    with MetaInit():
        module = type(backbone)(**options, out_indices=sorted(stages))
    return sum(weight.requires_grad for weight in module.parameters())


def _old_levels(model: Part, resampler: Part | None, scope: str) -> list[Level]:
    old = model["backbone"]
    try:
        plain = {key: value for key, value in old.items() if key not in NO_EFFECT_ON_SHAPES}
        module = build_on_meta(type(old)(plain), scope)
        if isinstance(module, Backbone):
            levels = list(map(Level, module.out_channels, module.out_strides))
        else:
            levels = output_levels(module, side=to_2tuple(old.get("img_size", SIDE))[0])
        return output_levels(build_on_meta(resampler, scope), levels) if resampler else levels
    except Exception as error:  # the hosts' constructors can raise anything
        raise Incompatible(
            f"the outputs of its backbone {old['type']} could not be found ({first_line(error)})"
        ) from error


def _stages_for(strides: Sequence[int], backbone: Backbone) -> list[range]:
    """For each of the old outputs, the stages that stand in for it."""
    own, count, coarsest = backbone.out_strides, len(strides), strides[-1]
    finer = [stride for stride in strides if stride != coarsest]
    if list(strides) != sorted(strides) or len(set(finer)) < len(finer):
        raise Incompatible(
            f"its backbone's maps, at strides {list(strides)}, come from a decoder or from several branches, "
            "and are not the stages of an encoder"
        )
    single = len(set(own)) == 1
    if not set(strides) <= {*own, *(PYRAMID_STRIDES if single else ())} or (single and count > len(own)):
        raise Incompatible(f"it needs maps at strides {list(strides)}, and this backbone gives {list(own)}")
    lasts = range(len(own) - count, len(own))
    if single:
        return [range(last, last + 1) for last in lasts]
    # A dilated backbone goes deeper at its coarsest stride. Those maps take in our later stages.
    return [
        range(first, 1 + (max(first, last) if own[first] == coarsest else first))
        for first, last in zip(map(own.index, strides), lasts, strict=True)
    ]


def _adapt_input(config: Config, model: Part, new: Part, backbone: Backbone) -> list[str]:
    """What backbones of a single stride need of the images, and of their outputs."""
    if len(set(backbone.out_strides)) > 1:
        return []
    new["output_norm"] = True
    crops = not task_of(config).varying_sizes(training=True)
    preprocessor = _preprocessors(config)[0]
    if backbone.takes_one_size:
        if not crops or not preprocessor.get("size"):
            raise Incompatible("an MLP-Mixer takes one image size, and this config's images vary")
        new["image_size"] = size = tuple(preprocessor["size"])
        preprocessor["test_cfg"] = dict(size=size)
        model["test_cfg"] = dict(mode="slide", crop_size=size, stride=tuple(2 * side // 3 for side in size))
        return [f"Testing slides a window of {size}, the only size that this MLP-Mixer takes."]
    if crops and not preprocessor.get("test_cfg"):
        preprocessor["test_cfg"] = dict(size_divisor=backbone.out_strides[0])
        return ["Test images are padded to whole patches, so that labels stay in place."]
    return []


def _regularise(old: Part, new: Part, backbone: Backbone) -> list[str]:
    new["drop_path_rate"] = old.get("drop_path_rate") or DROP_PATH_RATE
    if old.get("with_cp"):
        new["with_cp"] = True
    change = f"All its stages train, with drop path {new['drop_path_rate']:g}"
    if any(isinstance(module, _BatchNorm) for module in backbone.modules()):
        new["norm_cfg"] = dict(type="SyncBN")
        change += " and SyncBN"
    return [f"{change}."]


def _set_weights(config: Config, model: Part, new: Part, backbone: Backbone) -> list[str]:
    changes = []
    for owner, key in ((config, "load_from"), (model, "pretrained"), (model, "init_cfg")):
        if owner.get(key) and (key != "init_cfg" or is_pretrained(owner[key])):
            changes.append(f"Removed {key}={owner[key]}: those weights are for the old backbone.")
            owner[key] = None

    weights = backbone.imagenet.get(str(backbone.arch))
    if not task_of(config).dense and not model["backbone"].get("init_cfg"):
        return [*changes, "It trains from scratch, as the old backbone did."]
    if weights is None or new.get("image_size", (224, 224)) != (224, 224):
        size = " at this image size" if weights else ""
        changes.append(
            f"It has no published weights{size}: it trains from scratch unless given --pretrained."
        )
        weights = Weights("")
    else:
        new["init_cfg"] = dict(type="Pretrained", checkpoint="imagenet")
        changes.append(f"It starts from the ImageNet weights {weights.source}.")
    return changes if "in_channels" in new else changes + _normalise(config, weights)


def _normalise(config: Config, weights: Weights) -> list[str]:
    changed = False
    for part in _preprocessors(config):
        wanted: Part = dict(mean=list(weights.mean), std=list(weights.std))
        if task_of(config).dense:
            wanted["bgr_to_rgb"] = True
        given = {key: list(value) if isinstance(value, tuple) else value for key, value in part.items()}
        if any(given.get(key) != value for key, value in wanted.items()):
            part.update(wanted)
            part.pop("rgb_to_bgr", None)
            changed = True
    if changed and any(key.startswith("teacher") for part in dicts_in(config.model) for key in part):
        raise Incompatible(
            "its teacher would be given images normalised for this backbone instead of its own"
        )
    return [f"Images are now RGB, with mean {list(weights.mean)} and std {list(weights.std)}."] * changed


def _preprocessors(config: Config) -> list[Part]:
    """The innermost ones, which do the normalising."""
    given = [part.get("data_preprocessor") for part in (*dicts_in(config.model), config)]
    found = [part for part in given if part and "data_preprocessor" not in part]
    if not found:
        raise Incompatible("it has no `data_preprocessor`, so its normalisation cannot be set")
    return found
