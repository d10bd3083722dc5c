"""The contract of every backbone, and all that they share."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar, Self

from mmengine.model import BaseModule
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from densevit import mmcv_ops
from densevit.checkpoints.filling import load_backbone, match_state, under
from densevit.checkpoints.reading import State, mirrored
from densevit.errors import UserError, unknown_name
from densevit.layers.recompute import recompute
from densevit.layers.residual import Residual
from densevit.ops.casting import autocast_input


@dataclass(frozen=True)
class Weights:
    """Published ImageNet weights, and the RGB normalisation that they expect."""

    source: str
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[float, float, float] = (58.395, 57.12, 57.375)


class Backbone(BaseModule):
    """Takes an NCHW batch of any size and returns a tuple of NCHW maps.

    A family sets the three tables, implements `forward_stages`, initialises its weights in the constructor,
    and ends that with `self.freeze()`. It passes the arguments from `out_indices` on as `**usual`.

    Args:
        arch: A name in `archs`, or a dict of that table's fields.
        channels, strides: Those of every stage's output.
        out_indices: The stages to return. Later ones are not run.
        frozen_stages: -1 freezes nothing, 0 the stem, and n the stem and the first n stages.
        norm_eval: Keeps BatchNorm's running statistics fixed during training.
        with_cp: Recomputes blocks in the backward pass, to save memory.
        init_cfg: `dict(type='Pretrained', checkpoint=SOURCE)`; "imagenet" means the published weights.

    Every family also takes `in_channels`, the images' bands. Weights for RGB are spread over them.
    Each takes `norm_cfg`, which defaults to the paper's norm, and `drop_path_rate`, which is the last block's
    and rises linearly from 0.
    """

    family: ClassVar[str]  # backbones are named <family>_<arch>
    archs: ClassVar[Mapping[str, Any]]  # a frozen dataclass for each size
    imagenet: ClassVar[Mapping[str, Weights]] = {}
    # What a classifier builds it with.
    classifier_options: ClassVar[Mapping[str, Any]] = dict(out_indices=(-1,))
    takes_one_size = False  # its weights fix the input's size, which the argument `image_size` sets
    pooled_count = 1  # how many features `pooled` gives

    def __init__(
        self,
        arch: str | Mapping[str, Any],
        channels: Sequence[int],
        strides: Sequence[int],
        out_indices: Sequence[int] = (0, 1, 2, 3),
        frozen_stages: int = -1,
        norm_eval: bool = False,
        with_cp: bool = False,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(init_cfg)
        stages = len(channels)
        if not out_indices or not all(-stages <= index < stages for index in out_indices):
            raise UserError(f"out_indices={out_indices} must name stages from 0 to {stages - 1}.")
        if not -1 <= frozen_stages <= stages:
            raise UserError(f"frozen_stages={frozen_stages} must be from -1 to {stages}.")
        self.arch = arch
        self.out_indices = tuple(index % stages for index in out_indices)
        self.out_channels = tuple(channels[index] for index in self.out_indices)
        self.out_strides = tuple(strides[index] for index in self.out_indices)
        self.frozen_stages = frozen_stages
        self.norm_eval = norm_eval
        self.with_cp = with_cp
        self.contiguous = mmcv_ops.is_compiled()  # necks hand our memory layout on to its operations

    @classmethod
    def sizes(cls, arch: str | Mapping[str, Any]) -> Any:
        """The row of `archs` for a name, or a new row from a dict of its fields."""
        if not isinstance(arch, str):
            return type(next(iter(cls.archs.values())))(**arch)
        if arch not in cls.archs:
            raise unknown_name(f"{cls.__name__} arch", arch, cls.archs)
        return cls.archs[arch]

    @abstractmethod
    def forward_stages(self, images: Tensor) -> Iterator[Tensor]:
        """Yields each stage's NCHW output in turn."""

    def stage_parts(self) -> list[list[Any]]:
        """The modules and parameters of the stem, and then of each stage. None stands for an absent one."""
        return [[part] for part in (self.get_submodule("stem"), *self.get_submodule("stages").children())]

    def depths_of_parameters(self, by_stage: bool = False) -> dict[Tensor, int]:
        """0 for the stem, and from 1 the block or the stage. Those that may stay new are left out.

        What lies between blocks goes with the one before it, or else with its stage's first.
        """
        starts = {
            next(module.parameters())
            for name, module in self.named_modules()
            if name.rpartition(".")[2].isdigit() and (isinstance(module, Residual) or hasattr(module, "mlp"))
        }
        depths: dict[Tensor, int] = {}
        blocks = 0
        for stage, parts in enumerate(self.stage_parts()):
            first = blocks + 1
            for part in parts:
                for parameter in part.parameters() if isinstance(part, nn.Module) else [part]:
                    blocks += parameter in starts
                    depths.setdefault(parameter, stage if by_stage or not stage else max(blocks, first))
        return {
            p: depths[p] for key, p in self.named_parameters() if p in depths and not self.may_stay_new(key)
        }

    def convert_weights(self, state: State) -> State:
        """Turns any known layout into ours. Ours, and keys it does not know, pass unchanged."""
        return state

    def may_stay_new(self, key: str) -> bool:
        """Whether only dense models have this tensor, so that ImageNet weights need not fill it."""
        return False

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        maps = list(islice(self.forward_stages(images), max(self.out_indices) + 1))
        maps = [autocast_input(maps[index]) for index in self.out_indices]  # LayerNorm gives float32
        return tuple(x.contiguous() if self.contiguous else x for x in maps)

    def pooled(self, images: Tensor) -> tuple[Tensor, ...]:
        """What a classifier's Linear reads, B x C. A distillation token gives a second entry."""
        return (self(images)[-1].mean((2, 3)),)

    def run(self, block: nn.Module, *inputs: Any) -> Any:
        """Calls a block, without keeping its activations under `with_cp`."""
        return recompute(block, *inputs) if self.with_cp else block(*inputs)

    def freeze(self) -> None:
        """Freezes what `frozen_stages` names, and stages that never run: DDP waits for all gradients."""
        for part in self._frozen_parts():
            part.requires_grad_(False)
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        fixed = [part for part in self._frozen_parts() if isinstance(part, nn.Module)]
        if self.norm_eval:
            fixed += [module for module in self.modules() if isinstance(module, _BatchNorm)]
        for module in fixed:
            module.eval()
        return self

    def init_weights(self) -> None:
        """Loads the weights that `init_cfg` names. Random values come from the constructor."""
        if self.init_cfg:
            if not isinstance(self.init_cfg, Mapping) or self.init_cfg.get("type") != "Pretrained":
                raise UserError("A backbone's init_cfg is None or dict(type='Pretrained', checkpoint=...).")
            source = self.init_cfg["checkpoint"]
            load_backbone(self, mirrored(self.published().source) if source == "imagenet" else source)
        self.is_init = True

    def published(self) -> Weights:
        """The published ImageNet weights of this size."""
        if not isinstance(self.arch, str) or self.arch not in self.imagenet:
            raise UserError(
                f"{type(self).__name__} has no published weights for arch={self.arch}. "
                "Give --pretrained PATH, or train from scratch with --pretrained none."
            )
        return self.imagenet[self.arch]

    def _frozen_parts(self) -> list[nn.Module | nn.Parameter]:
        parts = self.stage_parts()
        for stage, norm in getattr(self, "out_norms", {}).items():  # by the number of their stage
            parts[int(stage) + 1].append(norm)
        groups = parts[: self.frozen_stages + 1] + parts[max(self.out_indices) + 2 :]
        return [part for group in groups for part in group if part is not None]

    def _load_from_state_dict(self, state_dict: State, prefix: str, *args: Any) -> None:
        """Converts and verifies on every load path: the hosts' own loaders would only warn."""
        result = match_state(self, under(state_dict, prefix))
        if fault := result.fault():
            raise UserError(
                f"The weights under {prefix!r} do not fit {type(self).__name__}: {fault}. Weights for the "
                "backbone alone go in its init_cfg=dict(type='Pretrained', checkpoint=...)."
            )
        for key in [key for key in state_dict if key.startswith(prefix)]:
            del state_dict[key]
        state_dict.update({prefix + key: value for key, value in result.state().items()})
        super()._load_from_state_dict(state_dict, prefix, *args)
