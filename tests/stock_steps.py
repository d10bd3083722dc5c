"""One training step of each of mmdet's configs on a generated batch, as it is and with one of our backbones.

As a script, `stock_steps.py FILE [WORD...]` keeps its results in FILE and repeats only the steps that failed,
of the configs whose names hold one of the words. Nothing is downloaded: every weight is random.
"""

import contextlib
import copy
import gc
import hashlib
import json
import logging
import sys
import time
import traceback
import warnings
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import densevit  # isort: skip  # noqa: F401
import numpy as np
import torch
from mmcv.cnn import ConvAWS2d
from mmdet.structures import DetDataSample, TrackDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine import MessageHub
from mmengine.optim import build_optim_wrapper
from mmengine.structures import InstanceData, PixelData

from densevit.adapt import backbone_swap
from densevit.configure.loading import load_config
from densevit.configure.overrides import dicts_in
from densevit.engine.hardware.device import to_device
from densevit.models.build import build_model, scope_of

MMDET = Path(find_spec("mmdet").origin).parent / ".mim"
BACKBONE = "pvtv2_b0"
WAYS = ("stock", "swapped")
FEWER = dict(num=4, max_per_img=8, nms_pre=50, num_queries=12, num_proposals=8, num_dn_queries=4)
FEWER |= dict(num_points=64, max_num_grid=2, max_masks_to_train=4, topk_masks_per_img=4)
SIDES = (64, 128, 320, 512)  # a deep pyramid, or SSD's unpadded layers, needs one of the larger
POOL = torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))


def stock_names():
    paths = sorted(MMDET.glob("configs/*/*.py"))
    return [f"{path.parent.name}/{path.name}" for path in paths if path.parent.name != "_base_"]


def shrink(config):
    """Fewer proposals, no pretrained weights and no resizing of the batch. Every layer stays."""
    for part in dicts_in(config.model):
        for key, most in FEWER.items():
            if isinstance(part.get(key), int) and (key != "num_points" or "oversample_ratio" in part):
                part[key] = min(part[key], most)
        for key in {"init_cfg", "pretrained", "teacher_ckpt", "batch_augments"} & part.keys():
            part[key] = None
    if wrapper := config.get("optim_wrapper"):
        wrapper.pop("accumulative_counts", None)
        if wrapper.get("type") == "AmpOptimWrapper":  # which needs a GPU
            wrapper.type = "OptimWrapper"
            wrapper.pop("loss_scale", None)


def quickly_built(config):
    """Drawing 40 million random numbers takes longer than the step, so the weights repeat a million."""

    def skipped(tensor, *args, **kwargs):
        return tensor.detach().zero_() if tensor.ndim < 2 else tensor

    with mock.patch.multiple(torch.Tensor, uniform_=skipped, normal_=skipped), contextlib.chdir(MMDET):
        model = build_model(config)  # a teacher's config is named from that folder
    teacher = getattr(model, "teacher_model", model)  # which is no submodule
    for parameter in dict.fromkeys([*model.parameters(), *teacher.parameters()]):
        if parameter.ndim > 1:
            for chunk in parameter.detach().view(-1).split(len(POOL)):
                torch.mul(POOL[: len(chunk)], 0.6 * parameter[0].numel() ** -0.5, out=chunk)
    for module in model.modules():
        if isinstance(module, ConvAWS2d):  # which takes its scale from the weights that it loads
            module.weight_gamma.fill_(0.6 * module.weight[0].numel() ** -0.5)
    return model


def sample(side, index):
    """Two objects of the first class, with every kind of label that a detector reads."""
    boxes = torch.tensor([[4.0, 6, 41, 44], [30, 25, 59, 62]]) * (side // 64) + index
    masks = np.zeros((2, side, side), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, boxes.int().tolist(), strict=True):
        mask[top:bottom, left:right] = 1
    facts = dict(img_shape=(side, side), ori_shape=(side, side), scale_factor=(1.0, 1.0), flip=False)
    facts |= dict(img_id=index, frame_id=index, homography_matrix=np.eye(3, dtype=np.float32))
    result = DetDataSample(metainfo=facts)
    result.gt_instances = InstanceData(
        bboxes=boxes,
        labels=torch.zeros(2, dtype=torch.long),
        masks=BitmapMasks(masks, side, side),
        instances_ids=torch.arange(2),
    )
    result.ignored_instances = InstanceData(bboxes=boxes[:0], labels=torch.zeros(0, dtype=torch.long))
    result.gt_sem_seg = PixelData(sem_seg=torch.from_numpy(100 * (1 - masks.max(0, keepdims=True))))
    return result


def batch(config, side):
    images = list(torch.randint(96, 144, (2, 3, side, side), dtype=torch.uint8))
    samples = [sample(side, index) for index in range(2)]
    steps = {str(part.get("type")) for part in dicts_in(config.get("train_dataloader") or {})}
    if "RTMDetSepBNHead" in str(config.model):  # it would read masks, as tensors
        for one in samples:
            del one.gt_instances.masks
    if "LoadProposals" in steps:
        for one in samples:
            one.proposals = InstanceData(bboxes=one.gt_instances.bboxes + 1, scores=torch.ones(2))
    preprocessor = config.model.get("data_preprocessor") or {}
    if preprocessor.get("type") == "TrackDataPreprocessor" and not preprocessor.get("use_det_processor"):
        video = TrackDataSample(metainfo=dict(key_frames_inds=[0], ref_frames_inds=[1]))
        video.video_data_samples = samples
        return dict(inputs=[torch.stack(images)], data_samples=[video])
    if "MultiBranch" in steps:
        branches = ("sup", "unsup_teacher", "unsup_student")
        return dict(
            inputs=dict.fromkeys(branches, images),
            data_samples={branch: copy.deepcopy(samples) for branch in branches},
        )
    return dict(inputs=images, data_samples=samples)


def take_step(config):
    """Returns the model. The few that depend on their own initial weights get them at a second attempt."""
    assert not config.model.get("language_model"), "it needs a language model from a hub"
    assert config.get("optim_wrapper"), "it has no optimiser"
    torch.manual_seed(0)
    try:
        return stepped(quickly_built(config), config)
    except (AssertionError, ValueError):
        model = quickly_built(config)
        model.init_weights()
        return stepped(model, config)


def stepped(model, config):
    """Forward, loss, backward and the optimiser's step, which must change weights and leave them finite."""
    model.train()
    MessageHub.get_current_instance().update_info_dict(dict(epoch=0, iter=0))  # as a Runner does
    if "densevit." in str(config.model):  # as `densevit train` lays it out
        to_device(model, torch.device("cpu"))
    trained = [parameter.detach() for parameter in model.parameters() if parameter.requires_grad]
    trained = [parameter.as_strided([min(parameter.numel(), 64)], [1]) for parameter in trained]
    before = torch.cat(trained)
    with scope_of(config):
        wrapper = build_optim_wrapper(model, config.optim_wrapper)
        # An hourglass would normalise maps of one pixel, and its gradients would overflow.
        for side in (136, *SIDES[2:]) if "Hourglass" in str(config.model) else SIDES:
            try:
                losses = model.train_step(batch(config, side), wrapper)
                break
            except (RuntimeError, AssertionError):
                if side == SIDES[-1]:
                    raise
    assert losses["loss"].isfinite(), "its loss is not finite"
    after = torch.cat(trained)
    assert after.isfinite().all() and not torch.equal(before, after), (
        "its weights did not move, or are not finite"
    )
    return model


def remembering_probes():
    """Hundreds of configs share a few dozen backbones, and finding one's outputs takes as long as a step."""
    probe, found = backbone_swap._old_levels, {}

    def remembered(model, *arguments):
        if (key := repr([model["backbone"], arguments])) not in found:
            found[key] = probe(model, *arguments)
        return found[key]

    return mock.patch.object(backbone_swap, "_old_levels", remembered)


def fingerprint(config):
    parts = [config.get(key) for key in ("model", "data_preprocessor", "optim_wrapper")]
    return hashlib.sha1(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()


def outcome(name, way, config, known):
    """What stopped the step, or nothing. Configs that differ only in their data or schedule share one."""
    keys = []
    try:
        config = copy.deepcopy(config or load_config(f"mmdet::{name}"))
        if way == "swapped":
            keys.append(f"before {fingerprint(config)}")
            if keys[-1] in known:
                return known[keys[-1]], keys
            backbone_swap.swap_backbone(config, BACKBONE)
        assert config.get("model"), "it has no model"
        shrink(config)
        keys.append(fingerprint(config))
        if keys[-1] in known:
            return known[keys[-1]], keys
        take_step(config)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return (
            f"{type(error).__name__}: {str(error)[:300]} ({Path(place.filename).name}:{place.lineno})",
            keys,
        )
    return "", keys


def survey(file, words=("",)):
    """For each way, what stopped each config. An empty text means that it took its step."""
    rows = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    results = {way: {row["name"]: row["error"] for row in rows if row["way"] == way} for way in WAYS}
    known = {key: "" for row in rows if not row["error"] for key in row["keys"]}
    offline = mock.patch("socket.getaddrinfo", side_effect=OSError("this survey is offline"))
    with (
        offline,
        remembering_probes(),
        warnings.catch_warnings(action="ignore"),
        file.open("a", buffering=1) as lines,
    ):
        for name in stock_names():
            ways = [way for way in WAYS if results[way].get(name) != ""]
            if not ways or not any(word in name for word in words):
                continue
            start, config = time.process_time(), None
            with contextlib.suppress(Exception):  # `outcome` tries again, and reports it
                config = load_config(f"mmdet::{name}")
            for way in ways:
                results[way][name], keys = outcome(name, way, config, known)
                known |= dict.fromkeys(keys, results[way][name])
                seconds, start = round(time.process_time() - start, 2), time.process_time()
                row = dict(name=name, way=way, error=results[way][name], keys=keys, seconds=seconds)
                print(json.dumps(row), file=lines)
    return results


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    gc.freeze()
    torch.set_flush_denormal(True)
    survey(Path(sys.argv[1]), sys.argv[2:] or [""])
