"""Rows for a backbone alone, forward and backward, beside the fastest of its peers."""

from copy import deepcopy
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from densevit.benchmark.measurement import WARMUP_CALLS, Figures, Side, measure
from densevit.benchmark.models import exact_convolutions, random_model, relative_error, share_weights
from densevit.benchmark.setting import Setting
from densevit.benchmark.speed.peers import MISSING
from densevit.benchmark.speed.row import NotRun, Trial, within_tolerance
from densevit.benchmark.speed.whole_models import CHECKED_SIZE, SMALL_SIZE
from densevit.benchmark.steps import accelerated
from densevit.engine.acceleration.workload import Workload
from densevit.engine.hardware.device import autocast, to_device
from densevit.engine.hardware.timing import time_alternately
from densevit.errors import UserError
from densevit.models.backbones import create_backbone
from densevit.tasks.base import Size

Peers = dict[str, nn.Module]  # the first computes exactly our function


def backbone(name: str, size: Size, batches: tuple[int, int], trial: Trial) -> Figures:
    """`batches` are those on a GPU and on a CPU."""
    setting = trial.setting
    size, count = SMALL_SIZE if setting.small else size, trial.batch(batches)
    x = torch.randn(count, 3, *size, device=setting.device)
    result: Figures = {"work": f"{name}, {count}x{size[0]}x{size[1]}", "note": MISSING}
    ours, sides = to_device(create_backbone(name), setting.device), {}
    if peers := _PEERS[name](size, trial):
        exact = next(iter(peers.values())).to(setting.device)
        if not share_weights(ours, exact):
            raise UserError(f"the peer's weights do not fit {name}, so it is another model")
        with torch.no_grad(), exact_convolutions():
            crop = x[:1, :, : CHECKED_SIZE[0], : CHECKED_SIZE[1]]
            for model in (ours, exact):
                model.eval()
            result["error"] = within_tolerance(relative_error(ours(crop), exact(crop)))
        candidates = {library: _side(peer.to(setting.device), x, setting) for library, peer in peers.items()}
        library = _fastest(candidates, setting)
        sides["peer"] = candidates[library]
        result["note"] = f"peer: {library}" + (
            f", the fastest of {', '.join(peers)}" if len(peers) > 1 else ""
        )
    sides |= _our_sides(ours, x, setting)
    return result | {"sides": measure(sides, setting, trial.counts)}


def classifier(name: str, timm_name: str, trial: Trial) -> Figures:
    """A classifier's pooled features at 224x224, beside timm's."""
    if not find_spec("timm"):
        raise NotRun("no peer: install timm")
    import timm

    setting = trial.setting
    count = 1 if setting.small else 64 if setting.on_gpu else 4
    x = torch.randn(count, 3, 224, 224, device=setting.device)
    ours = to_device(create_backbone(name, classify=True, out_indices=(3,)), setting.device)
    peer = timm.create_model(timm_name, num_classes=0).to(setting.device)
    ours.load_state_dict(peer.state_dict())
    with torch.no_grad(), exact_convolutions():
        error = within_tolerance(relative_error(ours.eval().pooled(x[:1]), [peer.eval()(x[:1])]))
    sides = {"peer": _side(peer, x, setting)} | _our_sides(ours, x, setting, "pooled")
    result = {"work": f"{name}, {count}x224x224", "note": "peer: timm", "error": error}
    return result | {"sides": measure(sides, setting, trial.counts)}


def _our_sides(model: nn.Module, x: Tensor, setting: Setting, method: str = "__call__") -> dict[str, Side]:
    sides = {} if setting.compile == "off" else {"eager": _side(deepcopy(model), x, setting, method)}
    loss = partial(_loss, method)
    work = Workload(model, loss, lambda: [x], setting.precision, True, False, f"{x.shape} {method}")
    return sides | {"ours": accelerated(_side(model, x, setting, method), work, setting)}


def _loss(method: str, model: nn.Module, x: Tensor) -> Tensor:
    return torch.stack([maps.float().square().mean() for maps in getattr(model, method)(x)]).sum()


def _side(model: nn.Module, x: Tensor, setting: Setting, method: str = "__call__") -> Side:
    model.train()

    def forward() -> Any:
        with autocast(setting.device, setting.precision):
            maps = getattr(model, method)(x)
        return tree_leaves(getattr(maps, "feature_maps", maps))  # transformers wraps them

    def work() -> None:
        maps = forward()
        # Any dense gradient will do, and these cost no operation.
        torch.autograd.backward(maps, [found.detach() for found in maps])
        model.zero_grad()

    return Side(work, model, forward=forward)


def _fastest(sides: dict[str, Side], setting: Setting) -> str:
    if len(sides) == 1:
        return next(iter(sides))
    works = {library: side.work for library, side in sides.items()}
    calls = (setting.timed_calls, WARMUP_CALLS) if setting.on_gpu else (1, 0)
    timings = time_alternately(works, setting.device, *calls)
    return min(timings, key=lambda library: timings[library].median)


def _mpvit(size: Size, trial: Trial) -> Peers:
    if not trial.peers:
        return {}
    config = deepcopy(next(iter(trial.peers.values())))
    config.model.backbone.update(drop_path_rate=0.0, norm_eval=False)
    return {"the authors' MPViT": random_model(config, size).backbone}


def _swin(size: Size, trial: Trial) -> Peers:
    from mmdet.models import SwinTransformer

    stated = dict(model_type="swin", image_size=size, drop_path_rate=0.0, out_indices=[1, 2, 3, 4])
    others = _installed(stated, "swin_tiny_patch4_window7_224", img_size=size)
    return {"mmdet": SwinTransformer(drop_path_rate=0.0)} | others


def _pvtv2(size: Size, trial: Trial) -> Peers:
    from mmdet.models import PyramidVisionTransformerV2

    depths, widths = [3, 4, 6, 3], [64, 128, 320, 512]
    stated = dict(model_type="pvt_v2", depths=depths, hidden_sizes=widths, out_indices=[0, 1, 2, 3])
    stock = PyramidVisionTransformerV2(embed_dims=64, num_layers=depths, drop_path_rate=0.0)
    return {"mmdet": stock} | _installed(stated, "pvt_v2_b2")


def _installed(stated: dict[str, Any], timm_name: str, **options: Any) -> Peers:
    """`stated` is the config of transformers' backbone, and `options` are for timm's."""
    peers = {}
    if find_spec("timm"):
        import timm

        peers["timm"] = timm.create_model(timm_name, features_only=True, drop_path_rate=0.0, **options)
    if find_spec("transformers"):
        from transformers import AutoBackbone, AutoConfig

        peers["transformers"] = AutoBackbone.from_config(AutoConfig.for_model(**stated))
    return peers


_PEERS = {"mpvit_small": _mpvit, "swin_tiny": _swin, "pvtv2_b2": _pvtv2}
