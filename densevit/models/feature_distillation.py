"""Feature distillation: a backbone learns a frozen teacher's features beside its own task."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from densevit.checkpoints.bands import bands_of, colour_shares
from densevit.checkpoints.normalisation import normalisation_of
from densevit.checkpoints.reading import State
from densevit.layers.linear import Linear
from densevit.models.backbones.base import Backbone

# A teacher's patch stands for this many pixels a side, unless that gives too few or too many patches.
STRIDE = 16
FEWEST_PATCHES, MOST_PATCHES = 12 * 12, 32 * 32


def teacher_grid(height: int, width: int) -> tuple[int, int]:
    patches = min(max(height * width / STRIDE**2, FEWEST_PATCHES), MOST_PATCHES)
    scale = math.sqrt(patches / (height * width))
    return max(round(height * scale), 1), max(round(width * scale), 1)


class FeatureDistillation(nn.Module):
    """Adds `loss_teacher` to a model's losses, from the outputs of its `backbone`.

    It becomes a part of the model, so DDP and the optimiser find its projectors, but it is in no state dict.

    Args:
        teacher: On the model's device. Its outputs have one stride, and are joined into one target.
        channels: Those of the backbone's outputs.
    """

    compiled_methods = ("forward",)
    weight: Tensor
    scale: Tensor
    shift: Tensor
    colours: Tensor | None

    def __init__(self, model: Any, teacher: Backbone, channels: Sequence[int]) -> None:
        super().__init__()
        self.teach = teacher.eval().requires_grad_(False).forward  # a method, so it is no part of the model
        self.patch = teacher.out_strides[0]
        self.projectors = nn.ModuleList(Linear(count, sum(teacher.out_channels)) for count in channels)
        own, wanted = normalisation_of(model) or dict(mean=[0.0] * 3, std=[1.0] * 3), teacher.published()
        self.is_bgr = bool(own.get("bgr"))
        mean, std = (torch.tensor(own[key][:: -1 if self.is_bgr else 1]) for key in ("mean", "std"))
        self.register_buffer("scale", (std / torch.tensor(wanted.std)).view(3, 1, 1))
        self.register_buffer(
            "shift", ((mean - torch.tensor(wanted.mean)) / torch.tensor(wanted.std)).view(3, 1, 1)
        )
        # The teacher sees the bands as the three colours whose weights they would start from.
        self.register_buffer("colours", None if bands_of(model) == 3 else colour_shares(bands_of(model)))
        self.register_buffer("weight", torch.ones(()))
        self.seen: tuple[Tensor, Sequence[Tensor]] | None = None
        model.feature_distillation = self.to(next(teacher.parameters()).device)
        model.backbone.register_forward_hook(self._keep_maps)
        model.register_forward_hook(self._add_loss, with_kwargs=True)

    def forward(self, pixels: Tensor, maps: Sequence[Tensor]) -> Tensor:
        """The loss, for the student's images at the teacher's size, and its maps on the teacher's grid."""
        with torch.no_grad():
            if self.colours is not None:
                pixels = torch.einsum("nbyx,cb->ncyx", pixels, self.colours)
            pixels = torch.addcmul(self.shift, pixels.flip(1) if self.is_bgr else pixels, self.scale)
            features = torch.cat(self.teach(pixels), 1).float()
            target = _tokens(features)
            target = (target - target.mean(0)) / (target.std(0) + 1e-6)
        guesses = (projector(_tokens(x)) for projector, x in zip(self.projectors, maps, strict=True))
        return self.weight * torch.stack([F.mse_loss(guess.float(), target) for guess in guesses]).mean()

    def _keep_maps(self, backbone: nn.Module, inputs: tuple[Tensor], maps: Sequence[Tensor]) -> None:
        if self.training:
            self.seen = inputs[0], maps

    def _add_loss(self, model: Any, args: Any, kwargs: Mapping[str, Any], losses: Any) -> Any:
        if kwargs.get("mode") == "loss" and self.training:
            # A ViT classifier reads its class token and never makes the maps, so they take a second pass.
            images, maps = self.seen or (kwargs["inputs"], model.backbone(kwargs["inputs"]))
            # Resized outside `forward`, which the compiler would otherwise compile anew for each size.
            grid = teacher_grid(*images.shape[2:])
            pixels = F.interpolate(
                images, [self.patch * side for side in grid], mode="bilinear", antialias=True
            )
            pooled = [F.adaptive_avg_pool2d(x, grid) for x in maps]
            losses = {**losses, "loss_teacher": self(pixels, pooled)}
        self.seen = None
        return losses

    def state_dict(self, *args: Any, destination: Any = None, **options: Any) -> Any:
        return {} if destination is None else destination

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        state_dict.update(self.projectors.state_dict(prefix=f"{prefix}projectors."))


def _tokens(x: Tensor) -> Tensor:
    """NCHW to (N H W) x C."""
    return x.permute(0, 2, 3, 1).flatten(0, 2)
