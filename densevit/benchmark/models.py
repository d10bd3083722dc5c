"""Models with random weights for timing, and the check that two of them compute the same function."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from mmengine import Config
from mmengine.model import BaseModel
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from densevit.checkpoints.filling import match_state
from densevit.configure.overrides import dicts_in, set_pretrained
from densevit.models.build import build_model
from densevit.tasks import task_of
from densevit.tasks.base import Size


def random_model(config: Config, size: Size) -> BaseModel:
    """On the CPU, for inputs of `size`. Nothing is downloaded."""
    config = deepcopy(config)
    set_pretrained(config, "none")
    for part in dicts_in(config.model.get("data_preprocessor")):
        if part.get("size"):  # it would pad smaller images to the crop
            part["size"] = size
    torch.manual_seed(0)
    model = build_model(config)
    if hasattr(model, "backbone"):
        model.backbone.is_init = True  # a stock ResNet would zero its branches
    model.init_weights()  # some of mmdet's constructors leave raw memory
    for name, part in model.named_modules():
        if name.startswith("roi_head.") and name.endswith(".fc_cls"):
            # Otherwise no score passes the threshold, and NMS and the mask head would have no work.
            part.bias.data[0] = 4.0
    if hasattr(model, "dn_query_generator"):  # or DINO's outputs would hang on the order of its proposals
        model.query_embedding.weight.data[1:] = model.query_embedding.weight.data[0]
    return model


def share_weights(ours: nn.Module, peer: nn.Module) -> bool:
    """Gives our model the peer's weights, if they fit."""
    result = match_state(ours, peer.state_dict())
    if result.fault():
        return False
    ours.load_state_dict(result.state())
    return True


def output_error(ours: BaseModel, peer: BaseModel, config: Config, size: Size) -> float:
    """The relative error between two models' raw outputs for one image, in float32."""

    def outputs(model: BaseModel) -> list[Tensor]:
        data = model.eval().data_preprocessor(task_of(config).random_batch(config, 1, size, labelled=False))
        leaves = tree_leaves(model(**data, mode="tensor"))
        # Proposals with nearly equal scores may come in either order.
        proposes = hasattr(model, "roi_head") or getattr(model, "as_two_stage", False)
        return [leaf.flatten().sort().values for leaf in leaves] if proposes else leaves

    with torch.no_grad(), exact_convolutions():
        return relative_error(outputs(ours), outputs(peer))


def exact_convolutions() -> Any:
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def relative_error(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    """The largest relative L2 error over pairs of tensors. It is NaN if any value is."""
    pairs = zip(ours, theirs, strict=True)
    errors = [(a.double() - b.double()).norm() / b.double().norm().clamp_min(1e-30) for a, b in pairs]
    return torch.stack(errors).max().item()
