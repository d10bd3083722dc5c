"""Refuses a mistyped key, which mmengine would store and nothing would read."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from mmengine import registry

from densevit.configure.parts import arguments_of
from densevit.errors import UserError

# What the Runners read from the top of a config, whether or not its file sets it.
TOP_LEVEL = (
    *(f"{split}_{part}" for split in ("train", "val", "test") for part in ("cfg", "dataloader", "evaluator")),
    *("model", "load_from", "resume", "tta_model", "tta_pipeline", "optim_wrapper", "param_scheduler"),
    *("auto_scale_lr", "randomness", "custom_hooks", "custom_imports", "default_hooks", "default_scope"),
    *("env_cfg", "launcher", "experiment_name", "log_level", "log_processor", "visualizer", "work_dir"),
    *("find_unused_parameters", "model_wrapper_cfg", "sync_bn", "distil", "time_limit", "head_start"),
    *("activation_checkpointing", "compile", "efficient_conv_bn_eval", "runner_type", "load_from_optional"),
    "schedule_unit",
)

_LOADER = """dataset sampler batch_sampler batch_size num_workers persistent_workers pin_memory drop_last
    collate_fn worker_init_fn prefetch_factor timeout multiprocessing_context num_batch_per_epoch"""
_HEADS = """mode crop_size stride rpn rpn_proposal rcnn assigner sampler allowed_border pos_weight debug nms
    nms_pre nms_post nms_thr nms_cfg max_per_img max_per_image max_num min_bbox_size score_thr iou_thr
    conf_thr mask_size mask_thr mask_thr_binary filter_thr num_points ga_assigner ga_sampler reg_assigner
    initial_assigner init size size_divisor topk top_k panoptic panoptic_on object_mask_thr"""
# The keys of the dicts that no constructor takes, by the dict's own key or its parent's.
_NESTED = {
    **dict.fromkeys(["train_dataloader", "val_dataloader", "test_dataloader"], _LOADER),
    **dict.fromkeys(["train_cfg", "test_cfg", "train_cfg.*", "test_cfg.*", "tta_cfg"], _HEADS),
    "nms": "iou_threshold score_threshold class_agnostic max_num split_thr min_score sigma method",
    "init_cfg": "checkpoint prefix map_location layer override",
    "norm_cfg": "requires_grad eps momentum num_groups affine",
    "metainfo": "classes palette thing_classes stuff_classes base_classes novel_classes",
    "filter_cfg": "filter_empty_gt min_size bbox_min_size",
    "data_prefix": "img img_path img_path2 seg seg_map_path depth_map_path",
    "optim_wrapper": "optimizer constructor paramwise_cfg clip_grad accumulative_counts loss_scale dtype",
    "clip_grad": "max_norm norm_type clip_value error_if_nonfinite",
    "paramwise_cfg": """custom_keys bias_lr_mult bias_decay_mult norm_decay_mult dwconv_decay_mult
        flat_decay_mult dcn_offset_lr_mult bypass_duplicate num_layers decay_rate decay_type
        layer_decay_rate""",
    "custom_keys.*": "lr_mult decay_mult",
    "default_hooks": "runtime_info timer logger param_scheduler checkpoint sampler_seed visualization",
    "env_cfg": "cudnn_benchmark mp_cfg dist_cfg resource_limit",
    "mp_cfg": "mp_start_method opencv_num_threads",
    "dist_cfg": "backend timeout port",
}
# Top-level dicts whose keys are all known, unless a custom `type` brings more.
_CLOSED = {
    "train_cfg": "max_iters max_epochs by_epoch val_interval val_begin dynamic_intervals",
    "val_cfg": "fp16",
    "test_cfg": "fp16",
    "time_limit": "minutes val_every",
    "distil": "when weight min_lr",
    "auto_scale_lr": "enable base_batch_size",
    "randomness": "seed deterministic diff_rank_seed",
    "custom_imports": "imports allow_failed_imports",
}
_LOOPS = (None, "IterBasedTrainLoop", "EpochBasedTrainLoop", "ValLoop", "TestLoop")
# Where the types below a top-level key are registered, by that key's last word.
_REGISTRIES = {
    "model": (registry.MODELS, registry.TASK_UTILS),
    "dataloader": (registry.DATASETS, registry.TRANSFORMS, registry.DATA_SAMPLERS),
    "evaluator": (registry.METRICS,),
    "wrapper": (registry.OPTIMIZERS,),
    "scheduler": (registry.PARAM_SCHEDULERS,),
    "hooks": (registry.HOOKS,),
}
# mmengine's marks, and keys that the hosts read outside a constructor or under an older name.
_ANYWHERE = (
    *("type", "_scope_", "_delete_", "bg_cls_weight", "in_index", "convert_to_iter_based"),
    *("deformable_groups", "iou_thr", "out_size", "sample_num"),
)


def check_keys(values: Mapping[str, Any], accepted: Mapping[str, Any]) -> None:
    """Checks the nested keys of `values` that `accepted` does not have too."""
    for name in filter(values.__contains__, TOP_LEVEL):
        _check(values[name], accepted.get(name), (name,), values.get("default_scope"))


def nearest(name: str, names: Iterable[str], likeness: float = 0.78) -> str | None:
    return next(iter(get_close_matches(name.lower(), list(names), 1, likeness)), None)


def _check(part: Any, accepted: Any, at: tuple[str, ...], scope: str | None) -> None:
    if part == accepted:
        return
    if isinstance(part, list | tuple):
        for index, item in enumerate(part):
            if not isinstance(accepted, list | tuple) or item not in accepted:
                _check(item, None, (*at, str(index)), scope)
    elif isinstance(part, dict):
        accepted = accepted if isinstance(accepted, dict) else {}
        scope = part.get("_scope_") or scope
        if new := [key for key in part if isinstance(key, str) and key not in (*accepted, *_ANYWHERE)]:
            _check_new(new, part, at, scope)
        for key, item in part.items():
            _check(item, accepted.get(key), (*at, str(key)), scope)


def _check_new(keys: list[str], part: dict[str, Any], at: tuple[str, ...], scope: str | None) -> None:
    """Where custom code may read other keys, only one that resembles a known key is refused."""
    if len(at) == 1 and at[0] in _CLOSED:
        known, is_closed = _CLOSED[at[0]].split(), part.get("type") in _LOOPS
    elif at[1:] in (("train_cfg",), ("test_cfg",)) and "rcnn" in part:
        known, is_closed = ["rpn", "rpn_proposal", "rcnn", "panoptic"], True
    else:
        is_inner = len(at) > 1 and at[-1] not in _NESTED and "type" not in part
        owner = f"{at[-2]}.*" if is_inner else at[-1]
        known, is_closed = _NESTED.get(owner, "").split() + _arguments(part.get("type"), at[0], scope), False
    for key in keys:
        if key in known:
            continue
        inner = [f"{name}.{key}" for name, item in part.items() if isinstance(item, dict) and key in item]
        meant = nearest(key, [*known, "type", "convert_to_iter_based"] if known else [])
        meant = meant or next((name for name in known if name.startswith(f"{key}_")), None)
        if meant or is_closed:
            meant = meant or " or ".join(inner) or nearest(key, known, 0.5)
            hint = f"Did you mean {meant}?" if meant else f"Choose from: {', '.join(known)}."
            raise UserError(f"Unknown config key {'.'.join(at)}.{key}. {hint}")


def _arguments(kind: Any, top: str, scope: str | None) -> list[str]:
    """The arguments of a registered type, and of its base classes. None are known if it is not found."""
    for root in _REGISTRIES.get(top.rpartition("_")[2], ()) if isinstance(kind, str) else ():
        with suppress(ImportError, RuntimeError), root.switch_scope_and_registry(scope) as scoped:
            if names := arguments_of(scoped.get(kind)):
                return list(names)
    return []
