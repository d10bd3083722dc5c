"""Layer-wise learning rate decay (Clark et al., ELECTRA, 2020) for our backbones."""

from typing import Any

from mmengine.optim import DefaultOptimWrapperConstructor
from torch import Tensor, nn

from densevit.console import say
from densevit.errors import UserError, unknown_name
from densevit.models.backbones.base import Backbone
from densevit.registry import OPTIM_WRAPPER_CONSTRUCTORS

HOSTS_CONSTRUCTORS = ("LearningRateDecayOptimizerConstructor", "LayerDecayOptimizerConstructor")
_KINDS = ("layer_wise", "layer_wise_vit", "stage_wise")


@OPTIM_WRAPPER_CONSTRUCTORS.register_module()
class LayerDecayOptimizerConstructor(DefaultOptimWrapperConstructor):
    """Takes the `paramwise_cfg` of mmdet's and mmseg's constructors, which know only their own backbones.

    The rate falls by `decay_rate` with each block, or each stage, from the head down to the stem. Biases,
    norms and the stem's tokens and position tables get no weight decay. mmengine's usual keys apply too.
    """

    def add_params(self, params: list[dict[str, Any]], module: Any, prefix: str = "", **options: Any) -> None:
        super().add_params(params, module, prefix, **options)
        if prefix:  # mmengine calls this for every module
            return
        backbone = getattr(module, "backbone", module)
        scales = self._scales(backbone) if list(backbone.parameters()) else {}  # a head start has none
        names = {parameter: name for name, parameter in module.named_parameters()}
        for group in params:
            (parameter,) = group["params"]
            group["lr"] = group.get("lr", self.optimizer_cfg["lr"]) * scales.get(parameter, 1)
            if parameter.ndim == 1 or names[parameter].endswith((".bias", "pos_embed", "_token", "_tokens")):
                group["weight_decay"] = 0.0

    def _scales(self, backbone: nn.Module) -> dict[Tensor, float]:
        settings = self.paramwise_cfg
        rate = settings.get("decay_rate", settings.get("layer_decay_rate"))
        if not isinstance(rate, int | float) or not 0 < rate <= 1:
            raise UserError(f"Layer-wise decay needs a paramwise_cfg.decay_rate from 0 to 1, not {rate!r}.")
        if (kind := settings.get("decay_type", "layer_wise")) not in _KINDS:
            raise unknown_name("decay_type", kind, _KINDS)
        if not isinstance(backbone, Backbone):
            raise UserError(
                f"{type(backbone).__name__} does not tell its depth. Use one of densevit's backbones, or set "
                "the rates in paramwise_cfg.custom_keys with no constructor."
            )
        depths = backbone.depths_of_parameters(by_stage=kind == "stage_wise")
        deepest = max(depths.values())
        if settings.get("num_layers", deepest) != deepest:
            say(f"The rate decays over this backbone's {deepest} layers, in place of num_layers.")
        return {parameter: rate ** (deepest + 1 - depth) for parameter, depth in depths.items()}
