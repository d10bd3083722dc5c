"""What the analyses share: a model's copy and units, and the loss with its penalty."""

from collections import Counter
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from densevit.errors import UserError
from densevit.layers.units import Unit
from densevit.models.foreign_units import foreign_units

Result = dict[str, Any]  # plain Python data, as in results.json
Loss = Callable[[Any, Any], Tensor]  # of a model and a batch; the same at every call
Score = Callable[[Any], float]  # of a model


class NotApplicable(UserError):
    """Says why an analysis cannot be run on a model. The report prints it in place of the result."""


def working_copy(model: nn.Module) -> Any:
    copy = deepcopy(model)
    copy.eval()  # the hosts' `train` methods return nothing
    return copy


def backbone_of(model: nn.Module) -> nn.Module:
    return getattr(model, "backbone", model)


def units_of(model: nn.Module) -> dict[Unit, Result]:
    """The units of a backbone, or of a model's `backbone`, each with what results say of it."""
    backbone: Any = backbone_of(model)
    units = list(backbone.units() if hasattr(backbone, "units") else foreign_units(backbone))
    if not units:
        raise NotApplicable(
            f"The units of {type(backbone).__name__} are not known. Give its class a units() method."
        )
    # Paths run side by side, so they share their place.
    places = list(dict.fromkeys((unit.module, unit.at_input) for unit in units))
    counts: Counter[str] = Counter()
    described = {}
    for unit in units:
        counts[unit.kind] += not unit.path
        name = f"{unit.kind} {counts[unit.kind]}" + ("" if unit.path is None else f", path {unit.path + 1}")
        depth = places.index((unit.module, unit.at_input)) / max(len(places) - 1, 1)
        described[unit] = dict(name=name, kind=unit.kind, path=unit.path, depth=depth)
    return described


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights that training moves."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not weights:
        raise NotApplicable("Every parameter of the model is frozen.")
    return weights


def squared_norm(tensors: Iterable[Tensor]) -> float:
    return sum(tensor.detach().double().square().sum().item() for tensor in tensors)
