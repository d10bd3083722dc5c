"""Rows for RF-DETR, beside the faster of transformers and the `rfdetr` package."""

from copy import deepcopy

import torch
from mmengine import Config
from torch import Tensor, nn

from densevit.benchmark.measurement import Figures, measure
from densevit.benchmark.models import exact_convolutions, random_model, share_weights
from densevit.benchmark.speed.row import NotRun, Trial, within_tolerance
from densevit.benchmark.steps import our_step, stock_step
from densevit.configure.loading import load_config
from densevit.errors import UserError
from densevit.tasks import task_of

SMALL = {"crop_size": (96, 96), "model": dict(backbone=dict(image_size=96), num_queries=10, groups=2)}
# The peers get one group of parameters, which is the least work for their optimiser.
PEER_OPTIMISER = dict(optimizer=dict(type="AdamW", lr=1e-4, fused=True), clip_grad=dict(max_norm=0.1))


def rfdetr_step(name: str, batches: tuple[int, int], trial: Trial, training: bool = True) -> Figures:
    """A training step, or images to their detections. `batches` are those on a GPU and on a CPU."""
    from densevit.benchmark.speed.rfdetr_peers import installed_peers  # it imports mmdet's models

    setting, images = trial.setting, trial.batch(batches)
    config = load_config(name, SMALL if setting.small else None)
    if not (peers := installed_peers(config)):
        raise NotRun("no peer: install transformers")
    size = config.crop_size
    ours, errors, sides = random_model(config, size).to(setting.device), [], {}
    batch = task_of(config).random_batch(config, images, size, training)
    for library, peer in peers.items():
        if not share_weights(ours, peer.to(setting.device).network):
            raise UserError(f"the weights of {library} do not fit {name}, so it is another model")
        errors.append(within_tolerance(_error(ours, peer, torch.randn(1, 3, *size, device=setting.device))))
        sides[library] = stock_step(
            peer, Config(dict(optim_wrapper=PEER_OPTIMISER)), batch, setting, training
        )
    if setting.compile != "off":
        sides["eager"] = our_step(deepcopy(ours), config, batch, setting.eager, training)
    sides["ours"] = our_step(ours, config, batch, setting, training)

    figures = measure(sides, setting, trial.counts)
    fastest, *others = sorted(peers, key=lambda library: figures[library]["time"]["median"])
    figures["peer"] = figures.pop(fastest)
    note = f"peer: {fastest}" + "".join(f", which is faster than {other}" for other in others)
    return dict(work=f"{name}, {images}x{size[0]}x{size[1]}", note=note, error=max(errors), sides=figures)


@torch.no_grad()
def _error(ours: nn.Module, peer: nn.Module, image: Tensor) -> float:
    """That of the median query, since two proposals with nearly equal scores may change places."""
    with exact_convolutions():
        outputs = zip(ours.eval()(image), peer.eval()(image), strict=True)
        by_query = [(a - b)[0].flatten(1).norm(dim=1) / b[0].flatten(1).norm(dim=1) for a, b in outputs]
    return torch.stack(by_query).median(1).values.max().item()
